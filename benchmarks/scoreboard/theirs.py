"""A natively built llama.cpp, with the methods of ours.py."""

import contextlib
import ctypes
import json
import random
import resource
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import llama_cpp

from benchmarks.scoreboard.apart import peak_bytes
from jinfer.hub.files import replacing
from jinfer.options.model import cache_folder

_BATCH = 512
_KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


class BetterAttention:
    """A test runs with flash attention on and off the first time, and after that with the faster."""

    def __init__(self, choices: Sequence[bool] = (True, False)) -> None:
        self._choices = choices
        self._winners = dict[object, list[bool]]()

    def rate(self, test: object, run: Callable[[bool], float]) -> float:
        rates = {flash: run(flash) for flash in self._winners.get(test, self._choices)}
        self._winners[test] = [max(rates, key=rates.__getitem__)]
        return max(rates.values())


class LlamaCpp:
    """It times the low-level decode call, with no sampler."""

    peak_bytes = staticmethod(peak_bytes)

    def __init__(self, path: Path, threads: int, context: int, depth: int = 0, kv_type: str = "f16") -> None:
        llama_cpp.llama_log_set(_SILENCE, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self._vocabulary = range(llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model)))
        self._path = path
        self._threads = threads
        self._size = context
        self._depth = depth
        self._kv_type = kv_type
        self._better = BetterAttention((True, False) if kv_type == "f16" else (True,))  # quantized values need it

    def prefill(self, tokens: int) -> float:
        return self._better.rate(("prefill", tokens), lambda flash: self._rate(flash, [tokens], 1))

    def decode(self, tokens: int, streams: int = 1) -> float:
        return self._better.rate(("decode", tokens, streams), lambda flash: self._rate(flash, [1] * tokens, streams))

    def _rate(self, flash: bool, counts: list[int], streams: int) -> float:
        past = self._filled(flash) if self._depth else None
        with self._context(flash, streams) as context:
            if past:
                _load(context, past, 0, self._depth)
            self._run(context, self._depth, [1], streams)  # a new context's first step is slow
            start = time.perf_counter()
            self._run(context, self._depth + 1, counts, streams)
            return streams * sum(counts) / (time.perf_counter() - start)

    @contextlib.contextmanager
    def _context(self, flash: bool, streams: int, unified: bool = False) -> Iterator[object]:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = self._size
        settings.n_seq_max = streams
        settings.flash_attn_type = int(flash)
        settings.kv_unified = unified
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.type_k = settings.type_v = _KV_TYPES[self._kv_type]
        if not (context := llama_cpp.llama_init_from_model(self._model, settings)):
            raise RuntimeError("llama.cpp cannot make a context")
        try:
            yield context
        finally:
            llama_cpp.llama_free(context)

    def _filled(self, flash: bool) -> Path:
        """A file with the state of `depth` tokens. Their values do not change the speed, so each batch is computed in
        an empty context and then joined to the rest, which saves most of an hour."""
        name = f"{self._path.stem}-{self._depth}-{self._kv_type}-{int(flash)}-{llama_cpp.__version__}.state"
        if not (path := cache_folder() / "benchmarks" / name).exists():
            with self._context(flash, 2, unified=True) as whole, replacing(path) as temporary:
                memory = llama_cpp.llama_get_memory(whole)
                for start in range(0, self._depth, _BATCH):
                    end = min(start + _BATCH, self._depth)
                    with self._context(flash, 1) as part:
                        self._run(part, start, [end - start], 1)
                        llama_cpp.llama_state_seq_save_file(part, bytes(temporary), 0, None, 0)
                    _load(whole, temporary, 1, end)
                    llama_cpp.llama_memory_seq_cp(memory, 1, 0, -1, -1)
                    llama_cpp.llama_memory_seq_rm(memory, 1, -1, -1)
                llama_cpp.llama_state_seq_save_file(whole, bytes(temporary), 0, None, 0)
        return path

    def _run(self, context: object, position: int, counts: list[int], streams: int) -> None:
        """A call for each count, with so many tokens of each stream, and the logits of each one's last."""
        batch = llama_cpp.llama_batch_init(streams * max(counts), 0, 1)
        for count in counts:
            batch.n_tokens = streams * count
            for row, token in enumerate(random.choices(self._vocabulary, k=batch.n_tokens)):
                stream, offset = divmod(row, count)
                batch.token[row] = token
                batch.pos[row] = position + offset
                batch.logits[row] = offset == count - 1
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = stream
            if llama_cpp.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            position += count
        llama_cpp.llama_synchronize(context)
        llama_cpp.llama_batch_free(batch)


def _load(context: object, path: Path, stream: int, length: int) -> None:
    llama_cpp.llama_state_seq_load_file(
        context, bytes(path), stream, (llama_cpp.llama_token * 1)(), 1, ctypes.c_size_t()
    )
    if llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(context), stream) != length - 1:
        raise RuntimeError(f"llama.cpp cannot read {path}; delete it")


class LlamaBench:
    """A user's own build."""

    def __init__(self, folder: Path, path: Path, threads: int) -> None:
        self._command = [folder / "llama-bench", "-m", path, "-t", threads, "-ngl", 0, "-r", 1, "-o", "json"]
        self._better = BetterAttention()

    def prefill(self, tokens: int) -> float:
        return self._rate("-p", tokens, "-n", 0)

    def decode(self, tokens: int) -> float:
        return self._rate("-p", 0, "-n", tokens)

    def peak_bytes(self) -> int:
        return 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    def _rate(self, *flags: object) -> float:
        def run(flash: bool) -> float:
            [row] = json.loads(subprocess.check_output([*map(str, [*self._command, *flags, "-fa", int(flash)])]))
            return row["avg_ts"]

        return self._better.rate(flags, run)


class LlamaCppChat:
    """Like llama-server by default, it keeps the conversation's prefix, has flash attention, and drafts nothing."""

    def __init__(self, path: Path, threads: int) -> None:
        counts = {"n_threads": threads, "n_threads_batch": threads}
        self._llm = llama_cpp.Llama(str(path), n_ctx=0, flash_attn=True, verbose=False, **counts)

    def reply(self, messages: list[dict], most_tokens: int) -> tuple[str, int, float]:
        start = time.perf_counter()
        reply = self._llm.create_chat_completion(messages, temperature=0, max_tokens=most_tokens)
        text = reply["choices"][0]["message"]["content"]
        seconds = time.perf_counter() - start
        return text, reply["usage"]["completion_tokens"], seconds
