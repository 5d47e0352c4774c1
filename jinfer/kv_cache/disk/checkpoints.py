"""One array to an Orbax checkpoint, and back."""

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
    with _contained():
        checkpointer().save(path, {"rows": rows})


def read_rows(path: Path) -> np.ndarray:
    with _contained():
        return np.asarray(checkpointer().restore(path)["rows"])


@functools.cache
def checkpointer() -> Any:
    """Plain Zarr without compression: keys and values hardly shrink, and any tool can read it."""
    with _contained():
        import orbax.checkpoint as ocp  # it takes half a second, and logs

        return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=False, use_compression=False))


class _StandIn(logging.Handler):
    """Does what Python does when the root logger has no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger and all(isinstance(handler, _StandIn) for handler in logger.handlers):
            logger = logger.parent
        if not logger and logging.lastResort:
            logging.lastResort.handle(record)


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Whatever Orbax raises becomes an OSError, and its log, which has a traceback for a full disk, is left out.

    It logs through absl, which would give a root logger without a handler one for good and double every line.
    """

    def is_anothers(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    logging.root.addHandler(stand_in := _StandIn(logging.WARNING))
    logging.getLogger("absl").addFilter(is_anothers)
    try:
        yield
    except Exception as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):  # in one of TensorStore's long messages
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise OSError(" ".join(str(error).split()) or type(error).__name__) from error
    finally:
        logging.getLogger("absl").removeFilter(is_anothers)
        logging.root.removeHandler(stand_in)
