"""Keeps the cached prompts of different API keys, and of different salts, apart.

The scope is hashed into a prompt's first token. Every page and snapshot is found by all the tokens before it, in memory
and on disk, so prompts of two scopes have nothing in common.
"""

import hashlib
import json
from collections.abc import Sequence

NO_OWNER = ""  # the library, a batch, and a server without keys


def scoped(tokens: Sequence[int], owner: str, salt: str | None = None) -> list[int]:
    """Returns the cache keys of `tokens` in this scope. With neither an owner nor a salt, they are the tokens."""
    if not tokens or (owner == NO_OWNER and not salt):
        return list(tokens)
    digest = hashlib.sha256(json.dumps([owner, salt or "", int(tokens[0])]).encode()).digest()
    return [~int.from_bytes(digest[:16]), *tokens[1:]]
