import jax
import pytest

from jinfer.devices.gpus import GPU
from jinfer.executor import compilation


@pytest.mark.parametrize(
    ("family", "models", "is_cached"),
    [
        ("CUDA", ["RTX 3090", "RTX 2080 Ti"], True),
        ("ROCm", ["RX 7900 XTX", "RX 7900 XTX"], True),
        ("ROCm", ["RX 7900 XTX", "RX 6800"], False),
    ],
)
def test_the_cache_is_off_where_it_cannot_tell_gpus_apart(monkeypatch, tmp_path, family, models, is_cached):
    gpus = [GPU(family, number, model) for number, model in enumerate(models)]
    monkeypatch.setattr(compilation, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(compilation, "accelerators", lambda: gpus)
    with compilation.cached_compilation():
        jax.jit(lambda x: x + 1).lower(1.0).compile()
    assert any(tmp_path.rglob("*-cache")) == is_cached and jax.config.jax_enable_compilation_cache
