"""Identifies a model by the content of its files, wherever they lie."""

import hashlib

import numpy as np

from jinfer.weights.content_hash import ContentHash
from jinfer.weights.file_watcher import FileWatcher
from jinfer.weights.header import Header

_SAMPLE_BYTES = 4096  # from the start, the middle and the end of each tensor


def fingerprint(header: Header) -> str:
    """Hashes the header and samples of every tensor, since reading all would take as long as a download.

    Saved conversations hold it, so a change here makes them all stale. An override of the context length leaves it
    as it is, since that changes no logit.
    """
    digest = hashlib.sha256()
    lengths = {key: value for key, value in header.overridden.items() if key.endswith(".context_length")}
    for key, value in {**header.metadata, **lengths}.items():
        data = value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
        digest.update(key.encode() + data)
    for tensor in header.tensors.values():
        digest.update(ascii((tensor.name, tensor.shape, tensor.type_id, tensor.offset)).encode())
        size = min(_SAMPLE_BYTES, tensor.nbytes)
        with tensor.path.open("rb", buffering=0) as file:
            for halves in range(3):
                file.seek(tensor.offset + (tensor.nbytes - size) * halves // 2)
                digest.update(file.read(size))
    return digest.hexdigest()[:16]


def whole_fingerprint(header: Header) -> str:
    """Adds every byte of the files to `fingerprint`. It waits for their hash, unless that is cached."""
    content = ContentHash(FileWatcher([header])).future.result()
    return hashlib.sha256(f"{fingerprint(header)} {content}".encode()).hexdigest()[:16]
