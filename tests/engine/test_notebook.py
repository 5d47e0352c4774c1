"""The library where a notebook has it: inside an event loop, and under interrupts."""

import asyncio
import signal
import sys
import threading
from pathlib import Path

import nbclient
import nbformat
import pytest

from jinfer.executor.model_runner import ModelRunner

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"

# A cell that interrupts its own kernel, as the stop button does, once the engine is at work on it.
INTERRUPTED = """
import os, signal, threading, time
def interrupt(engine=llm._engine):
    while not engine.statistics().running:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
llm.generate("Once", ignore_eos=True)
"""
AFTERWARDS = "print(llm.generate('1, 2, 3,', temperature=0, max_tokens=2).text, llm._engine.statistics().running)"


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.slow
def test_the_notebook_runs_and_survives_an_interrupted_cell(smollm, monkeypatch, tmp_path):
    smollm("q8_0")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    stopped = nbformat.v4.new_code_cell(INTERRUPTED, metadata={"tags": ["raises-exception"]})
    notebook.cells[-1:-1] = [stopped, nbformat.v4.new_code_cell(AFTERWARDS)]
    nbclient.NotebookClient(notebook, timeout=300).execute()

    _, chat, stream, plot, jitted, mapped, stopped, afterwards, _ = (c for c in notebook.cells if "outputs" in c)
    assert "Paris" in printed(chat) and printed(stream).strip() and "image/png" in plot.outputs[-1].data
    assert "Paris" in printed(jitted) and all(city in printed(mapped) for city in ("Rome", "Madrid", "Tokyo"))
    assert stopped.outputs[-1].ename == "KeyboardInterrupt" and printed(afterwards).split() == ["4", "0"]


def test_calls_work_inside_a_running_event_loop(llm):
    options = {"max_tokens": 5, "seed": 1}

    async def cell():
        streamed = [token for delta in llm.stream("a", **options) for token in delta.token_ids]
        return llm.generate("a", **options).token_ids, streamed

    assert asyncio.run(cell()) == (llm.generate("a", **options).token_ids,) * 2


@pytest.mark.parametrize("call", ["generate", "stream", "logits"])
def test_an_interrupt_stops_the_work_and_leaves_the_model_usable(llm, monkeypatch, call):
    before = llm.generate("a", max_tokens=5, seed=1).token_ids
    caught = threading.Event()
    forward = ModelRunner.forward

    def interrupt_the_step(*arguments):
        while not caught.wait(0.2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return forward(*arguments)

    calls = {
        "generate": lambda: llm.generate(["a", "b"] * 4, ignore_eos=True),
        "stream": lambda: list(llm.stream("a", ignore_eos=True)),
        "logits": lambda: llm.logits([1] * 100),
    }
    monkeypatch.setattr(ModelRunner, "forward", interrupt_the_step)
    with pytest.raises(KeyboardInterrupt) as kept:  # a notebook keeps the traceback, and so the frames
        calls[call]()
    statistics = llm._engine.statistics()
    caught.set()
    assert kept.traceback and (statistics.running, statistics.queued) == (0, 0)
    assert llm.generate("a", max_tokens=5, seed=1).token_ids == before
