"""Writes a batch's output, one result on each line. It is only appended to, so the file records the progress."""

import contextlib
import fcntl
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from jinfer.errors import RequestError
from jinfer.serving.batch.lines import ID_PREFIX, BatchLine
from jinfer.serving.protocols.fields import Json, encode

_RECORD_START = b'{"id":"' + ID_PREFIX.encode()


class ResultsFile:
    """Appends results to the output, and knows which lines it already answers."""

    def __init__(self, file: BinaryIO) -> None:
        self.failed: dict[str, bool] = {}  # for the id of each line that has been answered
        self.settings: Json | None = None  # those of this run
        self.earlier_settings: list[Json] = []  # of the results that were there before, each once
        self.models: set[str] = set()  # of the earlier results that record no settings
        self._file = file

    def add(self, line: BatchLine, body: object, error: Json | None = None) -> None:
        response = {"status_code": error["code"] if error else 200, "request_id": line.id, "body": body}
        summary = {"code": error["type"], "message": error["message"], "line": line.number} if error else None
        record = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": summary}
        self._file.write(encode(record | {"settings": self.settings}) + b"\n")
        self._file.flush()
        self.failed[line.id] = bool(error)

    def resume(self, path: Path, ids: Collection[str]) -> None:
        """Reads earlier results, and drops a truncated last one. Results of any other input are refused untouched."""
        with path.open("rb") as file:
            text = b"\n"
            for number, text in enumerate(file, 1):
                if not text.strip() or self._recall(text, ids):
                    continue
                if not _is_truncated_record(text):
                    raise RequestError(
                        f"{path}: line {number:,} is no result of this input; name another output, or remove that line"
                    )
                self._file.truncate(file.tell() - len(text))
                return
        if not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _recall(self, text: bytes, ids: Collection[str]) -> bool:
        """Notes an earlier result. Returns False if the text is no result for one of `ids`."""
        try:
            record = _load(text)
            if record["id"] not in ids:
                return False
            self.failed[record["id"]] = bool(record["error"])
            if not record["error"]:
                self._note_settings(record)
        except (TypeError, KeyError):
            return False
        return True

    def _note_settings(self, record: Json) -> None:
        settings = record.get("settings")
        if not isinstance(settings, dict):
            self.models.add(record["response"]["body"]["model"])
        elif settings not in self.earlier_settings:
            self.earlier_settings.append(settings)


@contextlib.contextmanager
def open_results(path: Path, ids: Collection[str]) -> Iterator[ResultsFile]:
    """Opens the output, and resumes it for the input's `ids`. A pipe or the like is written but not resumed."""
    with path.open("ab") as file:
        results = ResultsFile(file)
        is_file = path.is_file()
        if is_file:
            _lock(file, path)
            results.resume(path, ids)
        yield results
        if is_file:
            os.fsync(file)


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RequestError(f"{path}: another job is writing it; give each job an output of its own") from None
    except OSError:  # some clusters' file systems have no locks
        pass


def _is_truncated_record(text: bytes) -> bool:
    begins_as_record = _RECORD_START.startswith(text[: len(_RECORD_START)])
    return begins_as_record and not text.endswith(b"\n") and not _load(text)


def _load(text: bytes) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {}
