import random

import psutil
import pytest

import jinfer
from jinfer.hub.convert import convert
from tests import tiny
from tests.lengths import context_of


@pytest.mark.slow
def test_memory_follows_the_tokens_of_a_long_prompt(tmp_path):
    """The time goes into attention, so there is one head, whose F32 cache takes as much room as two in F16."""
    checkpoint = tiny.write_checkpoint(tmp_path, "qwen35", num_attention_heads=1, num_key_value_heads=1)
    path = tmp_path / "model.gguf"
    convert(checkpoint, path, "q8_0")
    options = {"cache_type_k": "f32", "cache_type_v": "f32", "threads": 1, "max_tokens": 3, "ignore_eos": True}
    prompt = random.Random(0).choices(range(256), k=170_000)
    process = psutil.Process()
    with jinfer.LLM(path, **context_of(path, 196_608), **options) as llm:
        llm.generate(prompt[:600])
        before = process.memory_info().rss
        for length in (42_500, 85_000, 170_000):
            assert llm.generate(prompt[:length]).usage.total_tokens == length + 3
            grown = process.memory_info().rss - before
            assert grown < length * (llm.plan.page_bytes / 32 + 200) + 15e6
        assert len(llm.generate("A new request").token_ids) == 3
        assert llm.generate([*prompt, 1]).usage.cached_tokens >= 170_000 - 4
