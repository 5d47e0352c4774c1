"""How fast a long conversation is saved and restored, and what that costs in memory and to a stream beside it.

To compute it would take hours on a CPU, so its pages hold random numbers. Their path to the disk and back is the
engine's own.
"""

import argparse
import itertools
import os
import threading
import time
from pathlib import Path

import jax
import numpy as np
import psutil

import jinfer
from jinfer.engine.core import EngineCore
from jinfer.hub.resolve import resolve
from jinfer.models.config import length_override
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.weights.header import read_header

GB = 1e9
MIB = 1 << 20


class Peak:
    """Of the process's own memory, which leaves out mapped files."""

    def __enter__(self) -> "Peak":
        self.first = self.most = self.now()
        self._ended = threading.Event()
        self._began = (time.perf_counter(), time.process_time())
        threading.Thread(target=self._watch).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.took = (
            f"{time.perf_counter() - self._began[0]:.1f} s ({time.process_time() - self._began[1]:.1f} s of CPU)"
        )
        self._ended.set()

    @staticmethod
    def now() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def _watch(self) -> None:
        while not self._ended.wait(0.02):
            self.most = max(self.most, self.now())


def fill(core: EngineCore, tokens: list[int]) -> None:
    cache = core.scheduler.cache
    rng = np.random.default_rng(0)

    def noise(parts: list) -> list:
        return jax.tree.map(lambda x: (rng.random(x.shape) / 9).astype(x.dtype), [part.row_shapes for part in parts])

    assert cache.load_pages(tokens, [noise(core.executor.page_storage.parts)] * (len(tokens) // PAGE_TOKENS))
    assert not cache.snapshots or cache.load_snapshot(tokens, noise(core.executor.state_storage.parts))
    core.executor.wait()


def forget_cached_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: str, folder: Path, count: int) -> None:
    folder.mkdir()
    tokens = np.random.default_rng(0).integers(1000, size=count - count % PAGE_TOKENS).tolist()
    sizes = {"ctx_size": count + 4096, "override_kv": length_override(read_header(resolve(model)), count + 4096)}
    with jinfer.LLM(model, **sizes, cache_ram=0, spec_type="none", slot_save_path=str(folder)) as llm:
        engine = llm._engine
        size = len(tokens) // PAGE_TOKENS * llm.plan.page_bytes + llm.plan.state_bytes
        engine.call(lambda core: fill(core, tokens))
        print(f"{len(tokens):,} tokens, {size / GB:.1f} GB")
        with Peak() as saving:
            engine.sleep()
        print(f"sleep: {saving.took}, {(saving.most - saving.first) / MIB:.0f} MiB more at the peak")

        forget_cached_files(folder)
        engine.wake()
        with Peak() as restoring:
            cached = llm.generate([*tokens, 1], max_tokens=0).usage.cached_tokens
        extra = (restoring.most - restoring.first - size) / MIB
        print(f"restore: {restoring.took} for {cached:,} tokens, {extra:.0f} MiB more than them at the peak")
        with Peak() as again:
            engine.sleep()
        print(f"sleep again: {again.took}")

        forget_cached_files(folder)
        stream = llm.stream([1], max_tokens=4000, ignore_eos=True, cache_prompt=False)
        alone = np.diff([time.perf_counter() for _ in itertools.islice(stream, 50)])
        (other := threading.Thread(target=lambda: llm.generate([*tokens, 1], max_tokens=0))).start()
        gaps = np.diff([time.perf_counter() for _ in itertools.takewhile(lambda _: other.is_alive(), stream)])
        other.join()
        print(f"a stream's ms between tokens: {1e3 * alone.mean():.0f} alone; beside a restore of {gaps.sum():.1f} s,")
        print(f"  {1e3 * gaps.mean():.0f} on average and {1e3 * np.percentile(gaps, 99):.0f} at the 99th percentile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="where to save; it must not exist yet")
    parser.add_argument("tokens", type=int)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")
    measure(args.model, args.folder, args.tokens)


if __name__ == "__main__":
    main()
