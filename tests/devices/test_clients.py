"""The copy of the CUDA plugin for a further architecture. Its client is tested on the simulator."""

import os
from types import SimpleNamespace

import pytest

from jinfer.devices import clients
from jinfer.errors import JinferError


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("JINFER_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "site/jax_plugins/xla_cuda13/xla_cuda_plugin.so"
    path.parent.mkdir(parents=True)
    path.write_text("first")
    (tmp_path / "site/nvidia").mkdir()
    (tmp_path / "site/nvidia/ptxas").write_text("assembler")
    return path


def test_each_architecture_has_a_file_of_its_own_that_finds_cudas_tools(library):
    turing = clients.copy_library(library, "cuda_sm_75")
    ada = clients.copy_library(library, "cuda_sm_89")
    assert len({path.stat().st_ino for path in (library, turing, ada)}) == 3
    assert turing.read_text() == "first"
    assert (turing.parent / "../../nvidia/ptxas").read_text() == "assembler"


def test_a_copy_is_kept_until_the_plugin_changes(library):
    copy = clients.copy_library(library, "cuda_sm_75")
    inode = copy.stat().st_ino
    assert clients.copy_library(library, "cuda_sm_75").stat().st_ino == inode
    library.write_text("later")
    os.utime(library, (0, library.stat().st_mtime + 60))
    assert clients.copy_library(library, "cuda_sm_75") == copy
    assert copy.read_text() == "later"


def test_a_cache_folder_that_cannot_be_written_is_explained(library, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file")
    monkeypatch.setattr(clients, "_load_plugin", lambda name: clients.copy_library(library, name))
    client = SimpleNamespace(local_devices=lambda: gpus)
    gpus = [
        SimpleNamespace(client=client, local_hardware_id=number, compute_capability=capability)
        for number, capability in enumerate(["8.6", "8.6", "7.5"])
    ]
    assert clients.with_own_compiler(gpus[1]) is gpus[1]
    with pytest.raises(JinferError, match=r"CUDA2 cannot be used beside .* set JINFER_CACHE"):
        clients.with_own_compiler(gpus[2])
