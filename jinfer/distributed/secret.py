"""Reads the secret that the hosts share, and proves by HMAC that a host has it, without sending it."""

import hashlib
import hmac
import json
import secrets

from jinfer.errors import RequestError
from jinfer.options.hosts import HostOptions
from jinfer.text.files import read_text


def read_secret(options: HostOptions, default: bytes) -> bytes:
    """Returns the secret in --host-secret-file, or the default if there is no such flag."""
    if options.host_secret_file is None:
        return default
    text = read_text(options.host_secret_file).strip()
    if not text:
        raise RequestError(f"{options.host_secret_file}: holds no secret")
    return text.encode()


def new_nonce() -> str:
    return secrets.token_hex(16)


def prove(secret: bytes, role: str, transcript: list[object]) -> str:
    """Signs what both sides have said. The role keeps one side's proof from serving as the other's."""
    return hmac.new(secret, json.dumps([role, transcript]).encode(), hashlib.sha256).hexdigest()


def is_proof(offered: object, secret: bytes, role: str, transcript: list[object]) -> bool:
    if not (isinstance(offered, str) and offered.isascii()):
        return False
    return hmac.compare_digest(offered, prove(secret, role, transcript))
