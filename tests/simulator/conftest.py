import os

import pytest

from benchmarks.gpu import whole
from tests.simulator.support import Simulator

# `scripts/test --simulator` runs these.
collect_ignore_glob = [] if os.environ.get("JINFER_TEST_SIMULATOR") else ["*"]


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    """Runs commands with a cache folder that all of this run's tests share, so each kernel is checked once."""
    folder = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        folder = folder.parent
    return Simulator(folder / "simulator-cache")


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """Gives the path of one of `tiny_drafters.NAMES`, in Q8_0 and with heads of sizes that have kernels."""
    folder = tmp_path_factory.mktemp("simulated")
    paths = {}

    def make(name):
        if name not in paths:
            paths[name] = whole.drafting_model(folder, name)
        return paths[name]

    return make
