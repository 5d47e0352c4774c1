"""The rows of the scoreboard, and their targets."""

import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.machine import JINFER
from benchmarks.models import model_path
from benchmarks.scoreboard import edits, limits
from benchmarks.scoreboard.apart import Remote, apart
from benchmarks.scoreboard.ours import Jinfer, JinferChat
from benchmarks.scoreboard.scores import Score, race
from benchmarks.scoreboard.theirs import LlamaBench, LlamaCpp, LlamaCppChat

# tokens: timed in a prefill, timed in decoding, and of context beyond any depth
PROMPT = 512
REPLY = 32
ROOM = 1024
STREAMS = 4
LONGEST_EDIT = 320
BANDWIDTH_SHARE = 0.92
EXTRA_BYTES = 500e6
START_SECONDS = 3
STREAMS_GAIN = 3.3


class Settings(NamedTuple):
    threads: int
    rounds: int
    depth: int
    peer: Path | None


class Targets(NamedTuple):
    """Least ratios. A large file's decoding may instead come near the limit of the memory."""

    prefill: float | None = None
    decode: float | None = None
    is_large: bool = False


FILES = {
    **dict.fromkeys(["135M-Q8_0", "360M-Q8_0", "synthetic-0.8B-Q8_0"], Targets(1.5, 1.1)),
    "1.7B-Q8_0": Targets(2, 1.2, True),
    "1.7B-Q4_K_M": Targets(1.5, 1.2, True),
    **{
        f"synthetic-{shape}-8L-{mix}": Targets(prefill, 1.2, True)
        for shape in ("27B", "35B-A3B")
        for mix, prefill in {"Q4": 1.5, "Q6": 1.5, "IQ3": 2}.items()
    },
}


def in_turns(engines: tuple[Remote, Remote], rounds: int, test: Callable[[Remote], float]) -> list[list[float]]:
    """Each engine's rate in each round. They take turns at going first."""
    rates: list[list[float]] = [[], []]
    for index in range(rounds):
        for side in (index % 2, 1 - index % 2):
            rates[side].append(test(engines[side]))
    return rates


def one_file(name: str, settings: Settings) -> Iterator[Score]:
    path = model_path(name)
    targets = FILES.get(name, Targets())
    threads = settings.threads
    peer = (LlamaBench, settings.peer, path, threads) if settings.peer else (LlamaCpp, path, threads, ROOM)
    with apart(Jinfer, path, threads, ROOM) as ours, apart(*peer) as theirs:
        for engine in ours, theirs:
            engine.prefill(PROMPT // 4)  # brings the weights into memory, with nearly all the experts
        prefills = in_turns((ours, theirs), settings.rounds, lambda engine: engine.prefill(PROMPT))
        decodings = in_turns((ours, theirs), settings.rounds, lambda engine: engine.decode(REPLY))
        peaks = ours.peak_bytes(), theirs.peak_bytes()
    machine = limits.of_machine(threads)
    token = limits.of_token(path)
    name = Path(name).name

    share = median(decodings[0]) * token.bytes_read / machine.bytes_read
    near_limit = (f"{BANDWIDTH_SHARE:.0%}", share >= BANDWIDTH_SHARE) if targets.is_large else None
    yield race(
        "Decode", name, *decodings, targets.decode, f"{share:.0%} of {machine.bytes_read / 1e9:.0f} GB/s", near_limit
    )
    share = median(prefills[0]) * token.multiply_adds / machine.multiply_adds
    yield race("Prefill", name, *prefills, targets.prefill, f"{share:.0%} of {machine.multiply_adds / 1e9:.0f} G/s")
    extra = peaks[0] - peaks[1]
    sizes = (f"{peak / 1e6:,.0f} MB" for peak in peaks)
    yield Score(
        "Peak memory", name, *sizes, f"+{EXTRA_BYTES / 1e6:.0f} MB", extra <= EXTRA_BYTES, f"{extra / 1e6:+,.0f} MB"
    )


def depth(kv_type: str, settings: Settings) -> Iterator[Score]:
    name = "synthetic-0.8B-8L-Q8_0"
    where = f"at {settings.depth:,}, {kv_type} KV"
    arguments = model_path(name), settings.threads, settings.depth + ROOM, settings.depth, kv_type
    with apart(Jinfer, *arguments) as ours, apart(LlamaCpp, *arguments) as theirs:
        decodings = in_turns((ours, theirs), settings.rounds, lambda engine: engine.decode(REPLY))
        prefills = in_turns((ours, theirs), settings.rounds, lambda engine: engine.prefill(PROMPT))
    yield race(f"Decode {where}", name, *decodings, 1.3)
    yield race(f"Prefill {where}", name, *prefills, 1.3)


def streams(settings: Settings) -> Iterator[Score]:
    arguments = model_path(name := "1.7B-Q8_0"), settings.threads, ROOM
    with apart(Jinfer, *arguments) as ours, apart(LlamaCpp, *arguments) as theirs:
        rates = in_turns((ours, theirs), settings.rounds, lambda engine: engine.decode(REPLY, STREAMS))
        gain = median(rates[0]) / median(ours.decode(REPLY) for _ in range(settings.rounds))
    near_limit = f"{STREAMS_GAIN} of one stream", gain >= STREAMS_GAIN
    yield race("Four streams", name, *rates, 1.5, f"{gain:.2f} of one stream", near_limit)


def conversation(settings: Settings) -> Iterator[Score]:
    """The engines take turns at each of its ten replies, so one round does. Each goes on from its own replies."""
    arguments = model_path(name := "1.7B-Q8_0"), settings.threads
    with apart(JinferChat, *arguments) as ours, apart(LlamaCppChat, *arguments) as theirs:
        sides = list(zip(*zip(_converse(ours), _converse(theirs), strict=True), strict=True))
    tokens, seconds = ([sum(turn[part] for turn in side) for side in sides] for part in range(2))
    ratio = seconds[1] / seconds[0]
    note = f"{tokens[0]:,} and {tokens[1]:,} tokens"
    yield Score("Ten edits of a file", name, *(f"{side:.0f} s" for side in seconds), "2", ratio >= 2, note, [ratio], 2)


def _converse(engine: Remote) -> Iterator[tuple[int, float]]:
    messages = [{"role": "system", "content": edits.SYSTEM}]
    for wish in edits.INPUTS:
        messages.append({"role": "user", "content": wish})
        text, tokens, seconds = engine.reply(messages, LONGEST_EDIT)
        messages.append({"role": "assistant", "content": text})
        yield tokens, seconds


def start(settings: Settings) -> Iterator[Score]:
    path = model_path(name := "135M-Q8_0")
    prompt = "What is the capital of France?"
    command = [JINFER, "chat", "-m", path, "-t", str(settings.threads), "-n", "1", "-p", prompt]
    _, *seconds = (_seconds_to_output(command) for _ in range(1 + settings.rounds))
    took = median(seconds)
    note = f"{min(seconds):.1f} to {max(seconds):.1f} s"
    yield Score("Second start", name, f"{took:.1f} s", "", f"{START_SECONDS} s", took < START_SECONDS, note)


def _seconds_to_output(command: list) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        _, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode())
    return seconds


ROWS: dict[str, Callable[[Settings], Iterator[Score]]] = {
    **{name: partial(one_file, name) for name in FILES},
    **{f"depth-{kv_type}": partial(depth, kv_type) for kv_type in ("f16", "q8_0")},
    **{row.__name__: row for row in (streams, conversation, start)},
}
