#!/usr/bin/env python
"""Remakes the Python stubs in jinfer/serving/grpc from the proto. Run it with the Python of .venv."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTO = "jinfer/v1/inference.proto"
PACKAGE = "jinfer.serving.grpc"


def make_stubs(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, PROTO], cwd=ROOT / "proto", check=True
        )
        for stub in Path(folder).glob("jinfer/v1/*"):
            # protoc names Python's modules after the proto's path.
            text = stub.read_text().replace("from jinfer.v1 import", f"from {PACKAGE} import")
            (target / stub.name).write_text(text.replace("jinfer.v1.inference_pb2", f"{PACKAGE}.inference_pb2"))


if __name__ == "__main__":
    make_stubs(ROOT.joinpath(*PACKAGE.split(".")))
