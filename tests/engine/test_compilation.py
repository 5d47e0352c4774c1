from unittest import mock

import jax
import pytest

from jinfer.engine import compilation


@pytest.mark.parametrize(("kinds", "is_cached"), [(["RTX 3090"] * 2, True), (["RTX 3090", "RTX 2080 Ti"], False)])
def test_unlike_cards_share_no_programs(monkeypatch, tmp_path, kinds, is_cached):
    monkeypatch.setattr(compilation, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(jax, "local_devices", lambda: [mock.Mock(device_kind=kind) for kind in kinds])
    with compilation.cached_compilation():
        jax.jit(lambda x: x + 1).lower(1.0).compile()
    assert any(tmp_path.rglob("*-cache")) == is_cached and jax.config.jax_enable_compilation_cache
