"""Whole models through `LLM`: tiny ones against the reference and with drafts, and the synthetic 27B's speed."""

import functools
import os
import queue
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jinfer
from benchmarks import synthetic
from benchmarks.gpu import sharing
from benchmarks.gpu.profiling import kernel_times
from jinfer.backends.isolation import Result, serve
from jinfer.engine.request import Event, Request, TokenEvent
from jinfer.hub.convert import convert
from jinfer.options.sampling import Sampling
from jinfer.weights.header import read_header
from tests import tiny, tiny_drafters

GREEDY = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
ONE_GPU = {"split_mode": "none"}
# The bytes of a GPU that the 27B takes: for each four layers, and for its ends, its caches and its working memory.
_FOUR_LAYERS = {"Q4": 1000 << 20, "Q6": 1500 << 20}
_BESIDE_LAYERS = 6 << 30


def kernel_sized(name: str) -> dict[str, Any]:
    """Changes to a tiny model's config, with which its heads are of sizes that have kernels."""
    rope = tiny.MODELS["qwen35"]["rope_parameters"]
    hybrid = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "rope_parameters": rope}
    return {"head_dim": 64} | (hybrid if "linear_key_head_dim" in tiny.MODELS[name] else {})


def tiny_model(folder: Path, name: str, type: str = "q8_0") -> Path:
    convert(tiny.write_checkpoint(folder, name, **kernel_sized(name)), folder / "model.gguf", type)
    return folder / "model.gguf"


def drafting_model(folder: Path, name: str) -> Path:
    models = {name: config | kernel_sized(name) for name, config in tiny.MODELS.items()}
    models["qwen35moe"] |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}  # two GPUs' blocks
    with mock.patch.dict(tiny.MODELS, models):
        return tiny_drafters.files_in(folder)(name, "q8_0")


def check_tiny(folder: Path, name: str) -> Result:
    path = tiny_model(folder, name)
    prompt = np.random.default_rng(0).integers(256, size=45).tolist()
    with jinfer.LLM(path, ctx_size=256, ubatch_size=32, spec_type="none", **ONE_GPU) as llm:
        if llm._engine.model.fallbacks:
            return {"error": f"these ran on the reference: {llm._engine.model.fallbacks}"}
        prefilled = llm.logits(prompt)
        reply = llm.generate(prompt, max_tokens=6, logprobs=0, **GREEDY)
        same = same_beside_neighbours(llm, prompt, 6)
        again = llm.generate(prompt + reply.token_ids[:-1], max_tokens=1, logprobs=0, **GREEDY)
        same_in_prefill = again.logprobs == reply.logprobs[-1:]
    with (
        mock.patch.dict(os.environ, JINFER_KERNELS="reference"),
        jinfer.LLM(path, ctx_size=256, spec_type="none", **ONE_GPU) as llm,
    ):
        logits = np.asarray(llm.logits(prompt + reply.token_ids[:-1]))
    # A near-tie between experts may fall either way, so it is the typical row that counts. 8-bit inputs cost 2%.
    distance = float(np.median(np.linalg.norm(prefilled - logits[:45], axis=1) / np.linalg.norm(logits[:45], axis=1)))
    logprobs = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[range(44, 50), reply.token_ids]
    decoded = float(np.median(np.abs(logprobs - [each.logprob for each in reply.logprobs])))
    result = {"prefill's distance": distance, "decoding's log-probabilities": decoded, "same with neighbours": same}
    result["same in prefill"] = same_in_prefill
    return result if distance < 0.05 and decoded < 0.1 and same and same_in_prefill else {"error": str(result)}


def check_drafts(folder: Path, target: str, drafter: str | None = None, tokens: int = 60, **options: Any) -> Result:
    """The names are of `tiny_drafters`. Some drafts must stand and some fall, and nothing may change by a bit."""
    path = drafting_model(folder, target)
    draft = drafter and str(drafting_model(folder, drafter))
    replies = []
    options = {"ctx_size": 256, "ubatch_size": 32} | ONE_GPU | options
    for drafts in ({"spec_type": "none"}, {"spec_draft_model": draft, "spec_draft_n_max": 3}):
        with jinfer.LLM(path, **options, **drafts) as llm:
            if llm._engine.model.fallbacks:
                return {"error": f"these ran on the reference: {llm._engine.model.fallbacks}"}
            replies.append(llm.generate([5, 106, 207], max_tokens=tokens, temperature=0.7, seed=1, logprobs=5))
    plain, drafted = replies
    same = (plain.token_ids, plain.logprobs) == (drafted.token_ids, drafted.logprobs)
    timings = drafted.timings
    result = {"drafted": timings.draft_n, "accepted": timings.draft_n_accepted, "same with drafts": same}
    return result if same and 0 < timings.draft_n_accepted < timings.draft_n else {"error": str(result)}


def same_beside_neighbours(llm: jinfer.LLM, prompt: list[int], count: int) -> bool:
    """They arrive with its first token, so it decodes beside their prefills and then beside their decoding."""
    engine = llm._engine
    events = queue.SimpleQueue()
    alone = llm.generate(prompt, max_tokens=count, logprobs=100, **GREEDY).logprobs
    sampling = Sampling(max_tokens=count, logprobs=100, **GREEDY)
    neighbours = [prompt, prompt[:3], [7]]
    beside = []

    def deliver(event: Event) -> None:
        while isinstance(event, TokenEvent) and neighbours:
            engine.submit(Request(tuple(neighbours.pop()), sampling), events.put if not neighbours else lambda _: None)
        beside.extend([event.logprob] if isinstance(event, TokenEvent) else [])

    engine.submit(Request(tuple(prompt), sampling), deliver)
    while not getattr(event := events.get(), "finish_reason", None):  # the last neighbour ends after all the others
        if isinstance(event, Exception):
            raise event
    return beside == alone


def write_27b(path: Path, mix: str, room: int) -> int:
    """Writes as many layers as fit in `room` bytes of a GPU, and on the disk, and says how many."""
    room = min(room, shutil.disk_usage(path.parent).free)
    layers = min(64, (room - _BESIDE_LAYERS) // _FOUR_LAYERS[mix] * 4)
    synthetic.write(path, "27B", mix, layers)
    return layers


def time_27b(path: Path, **options: Any) -> Result:
    """A token reads every tensor but the embedding."""
    size = sum(tensor.nbytes for name, tensor in read_header(path).tensors.items() if name != "token_embd.weight")
    prompt = list(range(1000, 3048))
    start = time.perf_counter()
    with jinfer.LLM(path, ctx_size=8192, ctx_checkpoints=0, spec_type="none", n_gpu_layers="all", **options) as llm:
        result: Result = {"seconds to start": time.perf_counter() - start}
        same = same_beside_neighbours(llm, prompt[:600], 8)
        prefill = functools.partial(llm.generate, prompt, max_tokens=1, **GREEDY)
        decode = functools.partial(llm.generate, prompt[:1], **GREEDY)
        with sharing.alone():
            result["prefill"] = statistics.median(prefill().timings.prompt_per_second for _ in range(3))
            result["decode"] = statistics.median(decode(max_tokens=128).timings.predicted_per_second for _ in range(3))
            result["a token's kernels"] = kernel_times(lambda: decode(max_tokens=16), steps=16)
            result["512 tokens' kernels"] = kernel_times(prefill, steps=4)
        fallbacks = llm._engine.model.fallbacks
    result |= {"GB/s": size * result["decode"] / 1e9, "same with neighbours": same, "fallbacks": fallbacks}
    return result if same and not fallbacks else {"error": str(result)}


def task(name: str) -> Result:
    with sharing.shared(), tempfile.TemporaryDirectory(dir=os.environ["JINFER_CACHE"]) as folder:
        if name.startswith("tiny drafts"):
            return check_drafts(Path(folder), *name.split()[2:])
        if name.startswith("tiny"):
            return check_tiny(Path(folder), name.split()[1])
        _, _, mix, _, gib, _ = name.split()
        path = Path(folder) / "27B.gguf"
        layers = write_27b(path, mix, int(gib) << 30)
        return {"layers": layers} | time_27b(path, **ONE_GPU)


if __name__ == "__main__":
    serve(task)
