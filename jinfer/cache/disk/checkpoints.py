"""One array to an Orbax checkpoint, and back."""

import contextlib
import functools
import logging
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
        import orbax.checkpoint as ocp  # it takes half a second

        logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT" not in str(record.msg))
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
    """Whatever Orbax raises becomes an OSError. It logs through absl, which would give a root logger without a handler
    one for good, and so double each line of the program's log."""
    logging.root.addHandler(stand_in := _StandIn(logging.WARNING))
    try:
        yield
    except Exception as error:
        cause = str(error).partition(" [source loc")[0]  # TensorStore's messages end with its source lines
        raise OSError(" ".join(cause.split()) or type(error).__name__) from error
    finally:
        logging.root.removeHandler(stand_in)
