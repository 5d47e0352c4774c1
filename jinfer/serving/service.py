"""What the gRPC and HTTP servers share. It exists before the model does, and imports no JAX."""

import hashlib
import hmac
from typing import TYPE_CHECKING

from jinfer.errors import RequestError, UnavailableError
from jinfer.options.server import ServerOptions
from jinfer.text.files import read_text

if TYPE_CHECKING:
    from jinfer.engine.prompts import Prompter


class Service:
    """`model` is the name that clients see if no alias is set."""

    def __init__(self, options: ServerOptions, model: str) -> None:
        self.options = options
        self.names = options.alias or (model,)
        self._digests = [_digest(key) for key in _keys(options)]
        self._prompter: Prompter | None = None

    @property
    def ready(self) -> bool:
        return self._prompter is not None and not self._prompter.engine.stopped

    @property
    def prompter(self) -> "Prompter":
        if self._prompter is None:
            raise UnavailableError("Loading model")
        if reason := self._prompter.engine.stopped:
            raise UnavailableError(reason)
        return self._prompter

    def open(self, prompter: "Prompter") -> None:
        self._prompter = prompter

    def admits(self, key: str | None) -> bool:
        """Digests are compared, and all of them, so the time tells nothing of a key or its length."""
        if not self._digests:
            return True
        offered = _digest(key or "")
        return sum(hmac.compare_digest(offered, digest) for digest in self._digests) > 0


def _keys(options: ServerOptions) -> list[str]:
    if options.api_key_file is None:
        return list(options.api_key)
    lines = [line.strip() for line in read_text(options.api_key_file).splitlines()]
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise RequestError(f"{options.api_key_file}: holds no key, which would leave the server open")
    return [*options.api_key, *keys]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
