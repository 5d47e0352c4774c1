import random

import psutil
import pytest

import jinfer


@pytest.mark.slow
def test_memory_follows_the_tokens_of_a_long_prompt(tiny_file):
    prompt, process = random.Random(0).choices(range(256), k=170_000), psutil.Process()
    with jinfer.LLM(tiny_file("qwen35", "q8_0"), ctx_size=196_608, max_tokens=3, ignore_eos=True) as llm:
        llm.generate(prompt[:600])
        before = process.memory_info().rss
        for length in (42_500, 85_000, 170_000):
            assert llm.generate(prompt[:length]).usage.total_tokens == length + 3
            grown = process.memory_info().rss - before
            assert grown < length * (llm.plan.page_bytes / 32 + 200) + 15e6
        assert len(llm.generate("A new request").token_ids) == 3
        assert llm.generate([*prompt, 1]).usage.cached_tokens >= 170_000 - 4
