import os
from pathlib import Path

import pytest

from tests.simulator import model_files
from tests.simulator.support import Simulator

# `scripts/test --simulator` runs these.
collect_ignore_glob = [] if os.environ.get("JINFER_TEST_SIMULATOR") else ["*"]


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    """Runs commands with one cache folder, so each kernel is checked once. It is new unless JINFER_CACHE is set."""
    folder = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        folder = folder.parent
    return Simulator(Path(os.environ.get("JINFER_CACHE") or folder / "simulator-cache"))


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """Gives the path of one of `tiny_drafters.NAMES`."""
    return model_files.drafting_models_in(tmp_path_factory.mktemp("simulated"))
