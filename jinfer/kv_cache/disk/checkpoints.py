"""Writes one array as an Orbax checkpoint, and reads it back."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


def write_rows(path: Path, rows: np.ndarray) -> None:
    with _contain_orbax():
        checkpointer().save(path, {"rows": rows})


def read_rows(path: Path) -> np.ndarray:
    with _contain_orbax():
        return np.asarray(checkpointer().restore(path)["rows"])


@functools.cache
def checkpointer() -> Any:
    """Returns a checkpointer for uncompressed Zarr, which any tool can read. A KV cache hardly compresses."""
    with _contain_orbax():
        import orbax.checkpoint as ocp  # it takes half a second, and logs

        return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, use_compression=False))


class _LastResortHandler(logging.Handler):
    """Does what Python does when the root logger has no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger and all(isinstance(handler, _LastResortHandler) for handler in logger.handlers):
            logger = logger.parent
        if not logger and logging.lastResort:
            logging.lastResort.handle(record)


@contextlib.contextmanager
def _contain_orbax() -> Iterator[None]:
    """Turns whatever Orbax raises into an OSError, and silences its log, which has a traceback for a full disk.

    Orbax logs through absl, which adds a handler to a root logger that has none. That would double every later line.
    """

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    handler = _LastResortHandler(logging.WARNING)
    logging.root.addHandler(handler)
    logging.getLogger("absl").addFilter(is_not_from_orbax)
    try:
        yield
    except Exception as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))  # in one of TensorStore's long messages
        if code:
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(" ".join(str(error).split()) or type(error).__name__) from error
    finally:
        logging.getLogger("absl").removeFilter(is_not_from_orbax)
        logging.root.removeHandler(handler)
