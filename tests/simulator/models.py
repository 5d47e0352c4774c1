"""Runs whole models. The tests run these functions on simulated GPUs."""

import gc
from dataclasses import dataclass
from typing import Any

import numpy as np

import jinfer
from simulator.counts import own_counts

GREEDY = {"temperature": 0, "ignore_eos": True, "cache_prompt": False}
SAMPLED = {"temperature": 0.7, "seed": 1, "ignore_eos": True, "logprobs": 2}


@dataclass
class Run:
    prefill_logits: np.ndarray
    tokens: list[int]
    logprobs: list[float]
    fallbacks: list[str]
    devices: set[str]
    counts: dict[str, Any]


def prefill_and_decode(path, prompt, **options):
    with jinfer.LLM(path, ctx_size=256, ubatch_size=32, parallel=1, spec_type="none", warmup=False, **options) as llm:
        logits = np.asarray(llm.logits(prompt))
        reply = llm.generate(prompt, max_tokens=6, logprobs=0, **GREEDY)
        logprobs = [each.logprob for each in reply.logprobs]
        devices = {device.name for group in llm.plan.groups for device in group}
        return Run(logits, reply.token_ids, logprobs, llm._engine.model.fallbacks, devices, own_counts())


@dataclass
class Conversation:
    replies: list[Any]  # to a long prompt and to an image, and then the same after sleeping
    fallbacks: list[str]
    planned: list[int]  # bytes on each GPU, as are the rest
    peak: list[int]
    before_sleep: list[int]
    asleep: list[int]
    after_waking: list[int]


def converse(path, text, image, sleeps, **options):
    """Asks about a long text and then about an image. If it `sleeps`, it then asks again."""
    about_text = [{"role": "user", "content": text}]
    about_image = [*about_text, {"role": "assistant", "content": "Yes."}]
    about_image.append({"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "?"}]})
    with jinfer.LLM(path, **options) as llm:

        def ask():
            return [llm.chat(messages, max_tokens=16, **SAMPLED) for messages in (about_text, about_image)]

        replies = ask()
        before_sleep = _memory("bytes_in_use")
        asleep = []
        if sleeps:
            llm.sleep()
            asleep = _memory("bytes_held")
            replies += ask()
        gpus = sorted((device for device in llm.plan.usage if not device.is_host), key=lambda device: device.name)
        planned = [llm.plan.total(gpu) for gpu in gpus]
        peak = _memory("peak_bytes_in_use")
        fallbacks = llm._engine.model.fallbacks
        return Conversation(replies, fallbacks, planned, peak, before_sleep, asleep, _memory("bytes_in_use"))


def _memory(name):
    gc.collect()
    return [gpu[name] for gpu in own_counts()["memory"]]
