import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from jinfer.errors import ModelError


def refusal(function, *args, **keywords):
    """The message of the error that the call must raise, which must be one line."""
    with pytest.raises(ModelError) as caught:
        function(*args, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change(tensors), folder / "model.safetensors")


def without(tensors, name):
    return {key: values for key, values in tensors.items() if key != name}


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    homes = {name: f"model-{i % 2 + 1:05d}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == home}, folder / home)
    edit_json(folder / "model.safetensors.index.json", weight_map=homes)
    (folder / "model.safetensors").unlink()
    return folder


def start_python(code):
    """Starts a process that ends as the command line does: in the message of a ModelError."""
    script = f"""
import resource, sys
from pathlib import Path
from jinfer.errors import ModelError
from jinfer.hub.resolve import resolve
try:
    {code}
except ModelError as error:
    sys.exit(str(error))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True, **pipes)
