"""The prefix cache on a hybrid model: what it saves, and that it changes no bit."""

import ctypes
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import jinfer
from tests.lengths import longer

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(256), k=2200)
EXACT = {"max_tokens": 3, "seed": 1, "logprobs": 20, "ignore_eos": True}


@pytest.fixture
def start(tiny_file):
    def start(name="qwen35moe", **options):
        path = tiny_file(name, "q8_0")
        return jinfer.LLM(path, override_kv=longer(path, 1 << 20), **{"ctx_size": 16384} | options)

    return start


def cached_tokens(llm, prompt, **options):
    """Also checks the reply against a cold run."""
    warm = llm.generate(prompt, **EXACT | options)
    cold = llm.generate(prompt, cache_prompt=False, **EXACT | options)
    assert warm.logprobs == cold.logprobs and cold.usage.cached_tokens == 0
    assert warm.timings.cache_n + warm.timings.prompt_n == len(prompt)
    return warm.usage.cached_tokens


def assert_nothing_leaked(llm):
    llm.generate([0], max_tokens=1)  # cancellations take effect in the next step
    scheduler = llm._engine._core.scheduler
    plan = llm.plan
    assert (scheduler.cache.pages.available, len(scheduler.free_slots)) == (plan.pages, plan.parallel)
    assert scheduler.cache.snapshots.available == plan.snapshots


@pytest.mark.parametrize(("name", "types"), [("qwen3", ("bf16", "q8_0")), ("qwen35moe", ("q4_0", "f16"))])
def test_warm_equals_cold_around_every_boundary(start, name, types):
    with start(name, ubatch_size=48, cache_type_k=types[0], cache_type_v=types[1]) as llm:
        for length in (5, 8, 9, 31, 32, 33, 35, 36, 37, 47, 48, 49, 63, 64, 65, 68, 95, 96, 97):
            prompt = TOKENS[length : 2 * length]
            cached_tokens(llm, prompt)
            assert cached_tokens(llm, prompt) >= length - 4
            assert cached_tokens(llm, [*prompt, 7, 7, 7]) >= length - 4


def test_a_shared_start_is_computed_at_most_twice(start):
    with start() as llm:
        replies = llm.generate([TOKENS[:2000] + [tail] * 40 for tail in (1, 2, 3)], **EXACT)
        assert sum(reply.timings.prompt_n for reply in replies) <= 2 * 2000 + 3 * 40
        assert cached_tokens(llm, TOKENS[:2000] + [4] * 40) == 2000


def test_a_cancelled_prefill_is_resumed(start, monkeypatch):
    with start(ubatch_size=100) as llm:
        scheduler = llm._engine._core.scheduler
        advance = scheduler.advance

        def advance_and_cancel(step):
            advance(step)
            if step[0].end == 300:
                step[0].sequence.cancelled = True
                step[0].sequence.deliver(jinfer.JinferError("hung up"))

        with monkeypatch.context() as patch, pytest.raises(jinfer.JinferError, match="hung up"):
            patch.setattr(scheduler, "advance", advance_and_cancel)
            llm.generate(TOKENS[:700])
        assert cached_tokens(llm, TOKENS[:700]) == 300


def test_without_room_for_snapshots_they_are_skipped(start):
    with start(ctx_checkpoints=0) as llm:
        assert [cached_tokens(llm, TOKENS[:100]) for _ in range(2)] == [0, 0]


def test_a_long_prompt_has_snapshots_along_it(start):
    with start(checkpoint_min_step=500) as llm:
        cached_tokens(llm, TOKENS)
        assert cached_tokens(llm, [*TOKENS[:1700], 1, 2, 3]) == 1500


@pytest.mark.parametrize(
    "options", [{}, {"ctx_checkpoints": 2}, {"ctx_checkpoints": 8, "cache_ram": 0, "checkpoint_min_step": 128}], ids=str
)
def test_an_agents_tool_loop(start, shared_data, options):
    template = shared_data / "templates/Qwen3.5-4B.jinja"
    tools = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
    call = {"type": "function", "function": {"name": "read", "arguments": {"path": "a.py"}}}
    with start(chat_template_file=template, **options) as llm:

        def turn(messages):
            reply = llm.chat(messages, chat_template_kwargs={"tools": tools}, **EXACT)
            cold = llm.chat(messages, chat_template_kwargs={"tools": tools}, cache_prompt=False, **EXACT)
            assert reply.logprobs == cold.logprobs
            llm.chat([{"role": "user", "content": f"Give a title to {len(messages)} messages."}], max_tokens=4)
            return reply.usage

        system = {"role": "system", "content": "You edit code. " * 20}
        messages = [system, {"role": "user", "content": "Fix the bug."}]
        first = before = turn(messages)
        for index in range(10):
            messages.append(
                {"role": "assistant", "content": "", "reasoning_content": f"Step {index}.", "tool_calls": [call]}
            )
            messages.append({"role": "tool", "content": "x = 1\n" * index})
            usage = turn(messages)
            assert before.prompt_tokens - usage.cached_tokens <= 32
            before = usage

        messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks."}]
        header = len(llm.tokenize("<|im_start|>assistant\n<think>\n"))
        assert turn(messages).cached_tokens >= first.prompt_tokens - header
        assert turn([system, {"role": "user", "content": "Another task."}]).cached_tokens >= first.prompt_tokens - 60


def test_a_reply_that_comes_back_unchanged_is_not_computed_again(start):
    with start() as llm:
        reply = llm.generate(TOKENS[:50], max_tokens=70, ignore_eos=True)
        assert cached_tokens(llm, TOKENS[:50] + reply.token_ids + [1, 2]) == 119


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_in_a_small_kv_cache_gets_the_replies_of_lone_cold_runs(start, seed):
    rng = random.Random(seed)
    with start(ctx_size=320, ubatch_size=40, parallel=3, ctx_checkpoints=3, cache_ram=seed) as llm:
        jobs = []
        for _ in range(70):
            known = rng.choice(jobs)[0] if jobs else []
            prompt = (known[: rng.choice([len(known), rng.randint(0, len(known))])] + rng.choices(range(256), k=40))[
                :240
            ]
            options = EXACT | {"max_tokens": rng.randint(1, 70)}
            cold = llm.generate(prompt, cache_prompt=False, **options).logprobs
            jobs.append((prompt, options, cold, rng.choice([None, rng.randint(1, len(cold))])))

        def run(job):
            prompt, options, cold, hang_up = job
            stream = llm.stream(prompt, **options)
            deltas = [delta for _, delta in zip(cold[:hang_up], stream, strict=False)]
            stream.close()
            assert [logprob for delta in deltas for logprob in delta.logprobs] == cold[:hang_up]
            return deltas[-1].reply.usage.cached_tokens if deltas[-1].reply else 0

        with ThreadPoolExecutor(5) as pool:
            assert sum(pool.map(run, jobs)) > 0
        assert_nothing_leaked(llm)


def test_memory_levels_off_under_a_small_cache_ram(start):
    with start(
        "qwen35moe-wide", ctx_size=256, cache_ram=3, ctx_checkpoints=2, cache_type_k="f32", cache_type_v="f32"
    ) as llm:
        resident = []
        for index in range(60):
            llm.generate(TOKENS[index : index + 200], max_tokens=1)
            if index in (19, 59):
                gc.collect()
                ctypes.CDLL(None).malloc_trim(0)  # the holes that earlier tests left in the heap would count as growth
                resident.append(psutil.Process().memory_info().rss)
        offered = 40 * (6 * llm.plan.page_bytes + 2 * llm.plan.state_bytes)
        assert resident[1] - resident[0] < offered / 4
        assert 2 << 20 < llm._engine._core.scheduler.cache.pages.swap.used <= 3 << 20
        assert_nothing_leaked(llm)
