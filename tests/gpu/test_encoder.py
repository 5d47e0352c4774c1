"""A whole tower on the interpreted kernels."""

import pytest

from jinfer.backends.pallas import self_check
from jinfer.backends.pallas.backend import is_tiled
from tests import levels
from tests.encoding import EXPECTED, distance, encoder_for, rows_of
from tests.tiny_vision import QWEN


def test_rows_are_near_those_of_transformers(vision_files, monkeypatch):
    asked = []
    monkeypatch.setattr(self_check, "prove", lambda kernels, *_: asked.extend(kernels) or frozenset(kernels))
    encoder = encoder_for(*vision_files(QWEN, type="q8_0"), levels.backend_named("ampere"))
    assert {"tensor-core matmul Q8_0", "tensor-core matmul F16", "tensor-core attention 64 1 f16 f16"} < {
        *map(str, asked)
    }
    assert is_tiled(encoder.weights.blocks[0].down.weight)
    assert distance(rows_of(encoder), EXPECTED[f"{QWEN}-rows"]) == pytest.approx(0, abs=0.03)
