import signal
import subprocess
import sys

import pytest

PROGRAM = """
import gc, signal, time
import jinfer.cli.main as cli

def in_a_collection():
    gc.callbacks.append(lambda *_: (gc.callbacks.clear(), signal.raise_signal(NUMBER)))
    gc.collect()

def in_an_import():
    import extension

cli.run = lambda _: (PLACE(), time.sleep(30))
cli.main()
"""
EXTENSION = """
import signal
try:
    signal.raise_signal(NUMBER)
except BaseException as error:
    raise ImportError from error
"""


@pytest.mark.parametrize("place", ["in_a_collection", "in_an_import"])
@pytest.mark.parametrize(("number", "line"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "ended by SIGTERM")])
def test_a_signal_is_not_lost_while_jax_loads(tmp_path, place, number, line):
    (tmp_path / "extension.py").write_text(EXTENSION.replace("NUMBER", str(number)))
    program = PROGRAM.replace("NUMBER", str(number)).replace("PLACE", place)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + number, f"jinfer: {line}\n")
