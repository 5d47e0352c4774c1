"""Finds what llama-server and Hugging Face's own tools have downloaded. Their caches are only ever read.

Both lay a repository out as models--OWNER--NAME, with its files in snapshots/COMMIT/ as links into blobs/.
"""

import contextlib
import os
from pathlib import Path

_HUB_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}


def repository_folders(repository: str) -> list[Path]:
    """Returns the repository's folder in each cache that has one. The hub ignores case."""
    name = f"models--{repository.replace('/', '--')}".lower()
    found = []
    for cache in _caches():
        with contextlib.suppress(OSError):
            found += [folder for folder in cache.iterdir() if folder.name.lower() == name]
    return found


def downloaded_commits(repository: str) -> list[Path]:
    """Returns the folder of each commit that has downloads, the main branch's first and then the newest."""
    found = []
    for folder in repository_folders(repository):
        main = ""
        with contextlib.suppress(OSError, ValueError):
            main = (folder / "refs" / "main").read_text().strip()
        with contextlib.suppress(OSError):
            ranks = {path: (path.name != main, -path.stat().st_mtime_ns) for path in (folder / "snapshots").iterdir()}
            found += sorted(ranks, key=ranks.__getitem__)
    return found


def _caches() -> list[Path]:
    """Returns llama-server's cache, if LLAMA_CACHE names one, and then Hugging Face's."""
    given = [Path(os.environ[name], inside) for name, inside in _HUB_VARIABLES.items() if os.environ.get(name)]
    caches = [given[0] if given else Path("~/.cache/huggingface/hub")]
    if os.environ.get("LLAMA_CACHE"):
        caches.insert(0, Path(os.environ["LLAMA_CACHE"]))
    return [Path(os.path.expanduser(cache)).absolute() for cache in caches]  # noqa: PTH111 (it never raises)
