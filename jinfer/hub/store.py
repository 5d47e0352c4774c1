"""The cache of models. Looking into it imports neither the hub's client nor the converter.

hub/OWNER/NAME/COMMIT/listing.json    the names of the commit's files
hub/OWNER/NAME/COMMIT/files/          those that have been downloaded
hub/OWNER/NAME/COMMIT/TYPE/           its conversion to that type
local/HASH/                           the conversion of a local folder, by the hash of its path

The folder of a conversion holds the checkpoint's projector, if it has a vision encoder, in mmproj/.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jinfer.errors import ModelError
from jinfer.hub.files import locked, replacing, writing
from jinfer.hub.other_caches import downloaded_commits
from jinfer.hub.targets import CONVERTER_VERSION, DEFAULT_TYPE
from jinfer.options.model import cache_folder

LAYOUT = "models-v1"


class NotCached(Exception):
    """Only the hub can tell, or supply, what is asked for."""


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit. Only one that is `online` downloads what it lacks."""

    repository: str
    commit: str
    names: list[str]
    online: bool
    elsewhere: Path | None = None  # the files' folder in another program's cache; `names` are then only those in it

    @property
    def folder(self) -> Path:
        return _repository_folder(self.repository) / self.commit

    @property
    def files(self) -> Path:
        return self.elsewhere or self.folder / "files"

    def lacks(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.files / name).is_file()]

    def refusal(self, cause: str) -> Exception:
        """Returns the error to raise. A cached listing proves nothing, since the repository may have changed."""
        return ModelError(f"{self.repository}: {cause}") if self.online else NotCached()

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of the files that are not cached."""
        missing = self.lacks(names)
        absent = [name for name in missing if name not in self.names or not self.online]
        if absent:
            raise self.refusal(f"the repository lacks {absent[0]}")
        for name in missing:
            from jinfer.hub.download import download

            older = [snapshot.files / name for snapshot in cached_snapshots(self.repository)]
            download(self.repository, self.commit, name, self.files / name, self.folder.parent, older)

    def converted(self, type: str, source: Callable[[], Path]) -> Path:
        """Returns the conversion to this type. If it must be made, `source` gives the checkpoint's folder."""
        stem = f"{self.repository.split('/')[1].lower()}-{type}"
        return _convert_once(source, _conversion(self.folder / type, stem), type)


def cached_snapshots(repository: str) -> list[Snapshot]:
    """Returns the cached commits of a repository, the newest first."""
    found = []
    for listing in _repository_folder(repository).glob("*/listing.json"):
        with suppress(OSError, ValueError, TypeError):  # a damaged listing is fetched again
            names = [str(name) for name in json.loads(listing.read_bytes())]
            found.append((listing.stat().st_mtime_ns, Snapshot(repository, listing.parent.name, names, online=False)))
    return [snapshot for _, snapshot in sorted(found, key=lambda entry: -entry[0])]


def snapshots_elsewhere(repository: str) -> list[Snapshot]:
    """Lists the GGUF files that other programs have downloaded. A checkpoint there might lack files that it needs."""
    found = []
    for folder in downloaded_commits(repository):
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if path.is_file())
        found.append(Snapshot(repository, folder.name, names, online=False, elsewhere=folder))
    return found


def newest_snapshot(repository: str) -> Snapshot:
    """Asks the hub for the newest commit, and caches its listing."""
    from jinfer.hub.download import list_files

    commit, names = list_files(repository)
    snapshot = Snapshot(repository, commit, names, online=True)
    with writing(snapshot.folder):
        snapshot.folder.mkdir(parents=True, exist_ok=True)
    with replacing(snapshot.folder / "listing.json") as temporary:
        temporary.write_text(json.dumps(snapshot.names))
    return snapshot


def converted_folder(folder: Path) -> Path:
    """Returns the conversion of a local checkpoint. Its name follows the sizes and times of the files."""
    folder = folder.resolve()
    patterns = ("[!.]*.safetensors", "[!.]*.json", "*.jinja", "additional_chat_templates/*.jinja")
    files = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    stem = f"{folder.name[:40]}-{_digest(repr(state))}-{DEFAULT_TYPE}"
    out = _conversion(cache_folder() / LAYOUT / "local" / _digest(str(folder)), stem)
    return _convert_once(lambda: folder, out, DEFAULT_TYPE)


def converted_projector(folder: Path, model: Path, type: str) -> Path | None:
    """Returns the projector for `model`, which is the conversion of the checkpoint in `folder` to that type."""
    out = model.parent / "mmproj" / f"mmproj-{model.name}"
    if out.is_file():
        return out
    # Most checkpoints have no vision encoder, and one look tells so without the converter's imports.
    config = folder / "config.json"
    if not config.is_file() or b'"vision_config"' not in config.read_bytes():
        return None
    from jinfer.hub.convert import has_vision_encoder

    return _convert_once(lambda: folder, out, type, projector=True) if has_vision_encoder(folder) else None


def _conversion(folder: Path, stem: str) -> Path:
    """Returns the file that some version of the converter has made, or else the one that this version would make."""
    paths = [folder / f"{stem}-v{version}.gguf" for version in range(CONVERTER_VERSION, 0, -1)]
    return next((path for path in paths if path.is_file()), paths[0])


def _convert_once(source: Callable[[], Path], out: Path, type: str, projector: bool = False) -> Path:
    if out.is_file():
        return out
    folder = source()
    from jinfer.hub.convert import convert, convert_projector

    with locked(out.parent / ".lock", f"convert to {out.name}"), writing(out):
        if not out.is_file():
            # The folder is this conversion's own: the rest is out of date, or was left by a killed process.
            for stale in [*out.parent.glob("*.gguf"), *out.parent.glob(".*.tmp")]:
                stale.unlink()
            write = convert_projector if projector else convert
            write(folder, out, type)
    return out


def _repository_folder(repository: str) -> Path:
    return cache_folder() / LAYOUT / "hub" / repository.lower()  # the hub ignores case


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
