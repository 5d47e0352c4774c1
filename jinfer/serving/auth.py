"""Checks API keys, for both HTTP and gRPC."""

import hashlib
import hmac
from contextvars import ContextVar

from jinfer.errors import RequestError
from jinfer.kv_cache.scopes import NO_OWNER
from jinfer.options.server import ServerOptions
from jinfer.text.files import read_text

# Identifies the key that authenticated this task's request. Each owner has a prefix cache scope of its own.
current_owner: ContextVar[str] = ContextVar("owner", default=NO_OWNER)


class ApiKeys:
    """Holds the digests of the keys from --api-key and --api-key-file."""

    def __init__(self, options: ServerOptions) -> None:
        self._digests = [_digest(key) for key in _read(options)]

    @property
    def first_owner(self) -> str:
        return self._digests[0].hex() if self._digests else NO_OWNER

    @property
    def joint_secret(self) -> bytes:
        """Gives a secret that only someone with all the keys can know. It is empty if there are none."""
        return b"".join(sorted(set(self._digests)))

    @property
    def are_required(self) -> bool:
        return bool(self._digests)

    def authenticate(self, *offered: str | None) -> bool:
        """Tells whether an offered key is valid, as any is if no key is set. The first valid one sets `current_owner`.

        Every digest is compared, so the time taken reveals nothing about a key or its length.
        """
        if not self._digests:
            return True
        digests = [_digest(key or "") for key in offered]
        matches = [ours for theirs in digests for ours in self._digests if hmac.compare_digest(theirs, ours)]
        if matches:
            current_owner.set(matches[0].hex())
        return bool(matches)


def _read(options: ServerOptions) -> list[str]:
    if options.api_key_file is None:
        return list(options.api_key)
    lines = [line.strip() for line in read_text(options.api_key_file).splitlines()]
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise RequestError(f"{options.api_key_file}: holds no key, which would leave the server open")
    return [*options.api_key, *keys]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
