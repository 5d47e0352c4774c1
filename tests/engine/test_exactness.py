"""Batching, chunking, threads and preemption change the speed and never a bit of the output."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jinfer
from jinfer.engine.scheduler import Scheduler
from tests import levels
from tests.lengths import context_of

TOKENS = np.random.default_rng(0).integers(0, 256, 700).tolist()
SAMPLED = {"seed": 5, "temperature": 1.5, "repeat_penalty": 1.2, "logprobs": 3, "ignore_eos": True}


def essence(reply):
    return reply.text, reply.token_ids, reply.logprobs, reply.finish_reason


@pytest.fixture(scope="module", params=levels.NATIVE)
def kernels(request):
    return request.param


@pytest.fixture(scope="module", params=["qwen3", "qwen35moe"])
def start(request, kernels, tiny_file):
    def start(**options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JINFER_KERNELS", kernels)
            path = tiny_file(request.param, "q8_0")
            return jinfer.LLM(path, **context_of(path, 2048) | options)

    return start


def test_logits_are_the_same_for_every_chunk_size(start):
    with start(ubatch_size=1024, threads=1) as llm:
        whole = llm.logits(TOKENS)
        for length in (1, 4, 5, 31, 32, 33, 63, 64, 65, 511, 512, 513):
            np.testing.assert_array_equal(llm.logits(TOKENS[:length]), whole[:length])
    for size in (1, 13, 100):
        with start(ubatch_size=size) as llm:
            np.testing.assert_array_equal(llm.logits(TOKENS), whole)


def test_logits_are_the_same_in_a_crowd(start):
    with start(ubatch_size=50) as llm, ThreadPoolExecutor(6) as pool:
        prompts = [TOKENS[offset : offset + 90 * offset] for offset in range(1, 7)]
        alone = [llm.logits(prompt) for prompt in prompts]
        neighbour = llm.stream(TOKENS[:3], ignore_eos=True)
        next(neighbour)
        for together, expected in zip(pool.map(llm.logits, prompts), alone, strict=True):
            np.testing.assert_array_equal(together, expected)


def test_replies_survive_batching_and_preemption(start, monkeypatch):
    unfinished = []
    release = Scheduler.release

    def spy(self, sequence):
        unfinished.append(len(sequence.tokens) - len(sequence.request.prompt) < 60)
        release(self, sequence)

    prompts = [TOKENS[length : 2 * length] for length in (1, 20, 33, 7, 64, 2)]
    with start(ctx_size=160, ubatch_size=24) as llm:
        alone = [essence(llm.generate(prompt, max_tokens=60, **SAMPLED)) for prompt in prompts]
        monkeypatch.setattr(Scheduler, "release", spy)
        assert [essence(reply) for reply in llm.generate(prompts, max_tokens=60, **SAMPLED)] == alone
    assert any(unfinished)


def test_decoding_has_the_logits_of_prefill(llm):
    reply = llm.generate(TOKENS[:10], max_tokens=40, **SAMPLED)
    logprobs = np.asarray(jax.nn.log_softmax(llm.logits(TOKENS[:10] + reply.token_ids)))[9:]
    for row, entry in zip(logprobs, reply.logprobs, strict=False):
        assert [token for token, _ in entry.top] == np.argsort(-row)[:3].tolist()
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-5)
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids


@pytest.mark.slow
def test_the_reference_samples_the_same_reply(tiny_file, monkeypatch):
    def replies():
        with jinfer.LLM(tiny_file("qwen35"), cache_type_k="f32", cache_type_v="f32", ubatch_size=4) as llm:
            return [reply.token_ids for reply in llm.generate([TOKENS[:9], TOKENS[9:12]], max_tokens=30, **SAMPLED)]

    native = replies()
    monkeypatch.setenv("JINFER_KERNELS", "reference")
    assert replies() == native
