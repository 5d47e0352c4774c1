"""Tries kernels against their references. The tests run these functions on simulated GPUs."""

import re
from unittest import mock

from jinfer.backends import trials
from jinfer.backends.pallas.backend import PALLAS
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.registry import choose_backend
from simulator.counts import own_counts
from tests import encoding


def compare(names):
    """Returns each kernel's result, and the names of the Pallas kernels that were launched."""
    backend = choose_backend()
    assert backend.name == PALLAS
    results = {name: trials.compare(Kernel.named(name), backend) for name in names}
    return results, launched()


def compare_with_wrong_ptx(name, pattern, replacement):
    """Changes the text of a kernel's PTX, which jinfer's own interpreter never reads."""
    from pallas_kernels.threads.ptx import utils

    emit = utils.inline_ptx

    def emit_changed(ptx, *arguments, **keywords):
        return emit(re.sub(pattern, replacement, ptx), *arguments, **keywords)

    with mock.patch.object(utils, "inline_ptx", emit_changed):
        return trials.compare(Kernel.named(name), choose_backend())


def encode(model, projector):
    """Returns a vision tower's rows for the stored images, and the names of the Pallas kernels that were launched."""
    return encoding.rows_of(encoding.encoder_for(model, projector)), launched()


def launched():
    suffix = "_mosaic_gpu_kernel"
    return {name.removesuffix(suffix) for name in own_counts()["kernels_by_name"] if name.endswith(suffix)}
