"""Each of the engine's and the sampler's options has its effect."""

import gc
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import jinfer
from jinfer.cli.flags import Parser
from jinfer.errors import ContextError
from jinfer.executor.dry import DryBreakers, TokenBytes
from jinfer.executor.model_runner import BatchBuilder, ModelRunner
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.settings import suggested_sampling
from jinfer.weights.header import read_header
from tests.edit import edited
from tests.ops.chain import distribution


def parsed(group, line):
    return group().take(Parser("serve", "", [group]).keywords(line.split()))


def test_llama_servers_spellings():
    engine = parsed(EngineOptions, "-np -1 -no-kvu -b 64 --no-warmup -fitt 512,256")
    assert engine == EngineOptions(parallel=4, kv_unified=False, batch_size=64, warmup=False, fit_target=(512, 256))
    lines = "", "--no-mmap", "--mlock", "--no-mmap --mlock", "-lm dio --mlock"
    assert [parsed(ModelOptions, line).effective_load_mode for line in lines] == [
        "mmap",
        "none",
        "mlock",
        "mlock",
        "dio",
    ]
    sampling = parsed(Sampling, r"--samplers top-k;temp --dry-sequence-breaker \n --dry-sequence-breaker a:")
    assert (sampling.samplers, sampling.breakers) == (("top_k", "temperature"), ("\n", "a:"))
    assert parsed(Sampling, "--dry-sequence-breaker none").breakers == ()


@pytest.mark.parametrize(
    ("group", "line", "reason"),
    [
        (Sampling, "--mirostat 2", "no Mirostat"),
        (Sampling, "--samplers top_k;infill", "no infill sampler"),
        (Sampling, "--samplers top_k;top_k", "each once"),
        (Sampling, "--samplers best", "some of penalties;dry"),
        (EngineOptions, "-ctk q5_1", "no kernels for a q5_1 cache"),
        (EngineOptions, "-np 0", "from 1 to 256"),
    ],
)
def test_what_is_not_built_is_refused(group, line, reason):
    with pytest.raises(jinfer.RequestError, match=reason):
        parsed(group, line)


def test_a_files_suggestions_are_the_defaults(llm, job, tiny_file, tmp_path):
    keys = {"sequence": "xtc;temperature", "xtc_probability": 0.5, "xtc_threshold": 0.25, "mirostat": 2}
    path = edited(tiny_file("llama"), tmp_path / "m.gguf", {f"general.sampling.{k}": v for k, v in keys.items()})
    suggested = suggested_sampling(read_header(path))
    assert suggested.take({"mirostat": 0}) == Sampling(
        samplers=("xtc", "temperature"), xtc_probability=0.5, xtc_threshold=0.25
    )
    with pytest.raises(jinfer.RequestError, match="suggests Mirostat"):
        job(llm._engine, [1], mirostat=suggested.mirostat)


def test_breakers_are_found_in_the_text(llm):
    spellings = TokenBytes(llm._engine.model.tokenizer)
    tokens = llm.tokenize("ab:cé<|im_end|>xy")
    assert DryBreakers(spellings, ["b:", "zz"], tokens[:4]).reach == 1
    assert DryBreakers(spellings, [], tokens).reach == len(tokens)
    breakers = DryBreakers(spellings, ["m_end", "é", ":"], tokens)
    assert breakers.reach == 2 and set(breakers.spared) == set(llm.tokenize(":é<|im_end|>"))


@pytest.mark.parametrize("breakers", [[], [":"]])
def test_dry_in_the_engine_is_that_of_numpy(llm, breakers):
    options = {"temperature": 0, "dry_multiplier": 3, "dry_allowed_length": 1, "dry_sequence_breakers": breakers}
    colon = llm.tokenize(":")[0]
    prompt = llm.tokenize("ab:ab:ab")
    biases = dict.fromkeys(prompt, 6.0)
    tokens = prompt + llm.generate(prompt, max_tokens=30, logit_bias=biases, **options).token_ids
    rows = np.asarray(llm.logits(tokens)) + 6 * np.isin(range(llm.plan.config.vocab_size), prompt)
    for at in range(len(prompt), len(tokens)):
        reach, spared = (tokens[:at][::-1].index(colon), [colon]) if breakers else (at, [])
        shares = distribution(rows[at - 1], Sampling().take(dict(options)), tokens[:at], reach, spared)
        assert shares[tokens[at]] == 1


def test_shares_of_the_kv_cache_steps_and_threads(tiny_file, monkeypatch):
    batches = set()
    pack = BatchBuilder.pack

    def spy(self, chunks, *arguments):
        batch = pack(self, chunks, *arguments)
        batches.add((int(batch.rows.count), batch.rows.backend.threads) if chunks else None)
        return batch

    monkeypatch.setattr(BatchBuilder, "pack", spy)
    options = {"kv_unified": False, "batch_size": 10, "threads": 1, "threads_batch": 2, "warmup": False}
    with jinfer.LLM(tiny_file("llama"), ctx_size=100, parallel=2, spec_type="none", **options) as llm:
        assert batches == {None}
        assert llm.generate([1] * 30, ignore_eos=True).usage.total_tokens == 50
        assert batches == {None, (1, 1), (10, min(2, len(os.sched_getaffinity(0))))}
        with pytest.raises(ContextError, match="exceeds the available context size") as caught:
            llm.generate([1] * 50)
        assert (caught.value.prompt_tokens, caught.value.context) == (50, 50)


def test_the_dry_run_finds_a_failing_device_before_any_request(tiny_file, monkeypatch):
    monkeypatch.setattr(ModelRunner, "forward", lambda *_: 1 / 0)
    with pytest.raises(jinfer.JinferError, match="the engine failed on CPU: ZeroDivisionError"):
        jinfer.LLM(tiny_file("llama"))


def locked_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0])


@pytest.mark.parametrize("mode", ["mmap", "none", "mlock", "mmap+mlock", "dio"])
def test_load_modes(tiny_file, tmp_path, mode):
    if "mlock" in mode and 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 4 << 20:
        pytest.skip("this process may not lock enough memory")
    gc.collect()
    path = shutil.copy(tiny_file("qwen3", "q8_0"), tmp_path)
    before = locked_bytes()
    model = jinfer.load(path, load_mode=mode)
    plain = jinfer.load(tiny_file("qwen3", "q8_0"))
    assert (path in Path("/proc/self/maps").read_text()) == ("mmap" in mode)
    assert (locked_bytes() - before >= model.params.embedding.data.nbytes) == ("mlock" in mode)
    np.testing.assert_array_equal(model.apply(model.params, [1, 2]), plain.apply(plain.params, [1, 2]))


def test_weights_that_must_be_resident_must_fit(tiny_file, monkeypatch):
    monkeypatch.setattr("jinfer.devices.devices.free_host_bytes", lambda: 1 << 20)
    with pytest.raises(jinfer.RequestError, match="do not fit in memory"):
        jinfer.LLM(tiny_file("wide"), mmap=False, ctx_size=32, ubatch_size=1, parallel=1, fit_target=0)
