"""Mixed traffic against one `jinfer serve`, in rounds that each end in a sleep. Run it as `python -m benchmarks.soak`.

It fails on any error that a client did not ask for, on a leak, or if a sampled reply differs from a lone run's.
Flags that it does not know go to the server.
"""

import argparse
import collections
import random
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.clients import Server, serving
from benchmarks.soak_clients import WAYS, Clients, Question, Said, Turn
from jinfer.models.config import length_override
from jinfer.weights.header import read_header

CONTEXT = 4096
IDLE_SECONDS = 2
MOST_TURNS = 10
PRIVATE = "marzipan"  # it is in every question, and must not reach the log
WORDS = ["lamp", "door", "river", "seven", "quiet", "under", "grün", "東京", "yesterday", "copper", "wind", "asks"]
MIX = {"reply": 55, "call": 15, "hang-up": 12, "bad request": 10, "poll": 4, "slot action": 2, "unload": 2}
SAVE_MIB = {"tiny": 16, "other": 1024}  # so little that entries are evicted


class Level(NamedTuple):
    """Of an idle server."""

    mib_awake: float
    mib_asleep: float
    threads: int
    files: int


SLACK = Level(1.03, 1.03, 1.1, 1.1)  # pools of threads and of connections vary by a few


class Soak:
    def __init__(self, server: Server, args: argparse.Namespace, folder: Path) -> None:
        self.counts = collections.Counter[str]()
        self.faults = list[str]()
        self.answers = list[tuple[Question, Said]]()
        self.levels = list[Level]()
        self.most_disk = 0.0
        self._server = server
        self._args = args
        self._folder = folder
        self._clients = Clients(server)
        self._users = [(random.Random(f"{args.seed} {index}"), list[Turn]()) for index in range(args.clients)]
        self._counting, self._start = threading.Lock(), (time.monotonic(), self._cpu_seconds())

    def round(self) -> None:
        """What the caches hold at its end follows the traffic, so every round has as much, however long it takes."""
        by_idling = len(self.levels) % 2 == 0
        with ThreadPoolExecutor(len(self._users)) as pool:
            list(pool.map(lambda user: self._behave(*user), self._users))
        self._await("requests stay open", lambda: not self._server.open_requests())
        if self.levels and not self._clients.on_slot("restore", 0):
            self.faults.append("an idle server has no room for a restore")
        self._clients.on_slot("erase", 0)
        self._clients.on_slot("save", 0)  # the name now holds nothing, so the whole folder is under the budget
        self._clients.http.post("/models/load").raise_for_status()
        awake = self._private_mib()
        if by_idling:
            self._await("it does not fall asleep while it is polled", self._clients.poll)
        else:
            self._await("it refuses to unload", lambda: self._clients.unload(by_grpc=len(self.levels) % 4 == 1))
        self._count("sleeps by idling" if by_idling else "sleeps by unloading")
        if not (self._clients.poll() and self._clients.poll()):
            self.faults.append("polling has woken it")
        process = self._server.process
        self.levels.append(Level(awake, self._private_mib(), process.num_threads(), process.num_fds()))
        disk = sum(path.stat().st_size for path in (self._folder / "jinfer-cache").rglob("*") if path.is_file())
        self.most_disk = max(self.most_disk, disk / 2**20)

    @property
    def share(self) -> float:
        """Of one processor, for the server and the clients together."""
        return (self._cpu_seconds() - self._start[1]) / (time.monotonic() - self._start[0])

    def _behave(self, rng: random.Random, turns: list[Turn]) -> None:
        first = "reply after a sleep" if turns else "reply"
        for kind in first, *rng.choices(list(MIX), list(MIX.values()), k=self._args.acts - 1):
            try:
                self._act(kind, rng, turns)
            except Exception as error:
                self.faults.append(f"{kind}: {type(error).__name__}: {error}")
            self._count(kind)
            while self.share > self._args.share:
                time.sleep(0.5 - time.monotonic() % 0.5)  # all look at once, so their requests share steps

    def _act(self, kind: str, rng: random.Random, turns: list[Turn]) -> None:
        clients = self._clients
        if kind == "bad request":
            clients.blunder(rng, CONTEXT)
        elif kind == "poll":
            clients.poll()
        elif kind == "unload":
            self._count("sleeps amid the traffic", clients.unload(by_grpc=rng.random() < 0.5))
        elif kind == "slot action":
            for action in ("save", "erase", "restore"):
                self._count("restores without room", not clients.on_slot(action, rng.randrange(self._args.slots)))
        elif kind == "hang-up":
            clients.hang_up(self._question(rng, turns, calls=False), rng, time.sleep)
        else:
            said, cached = clients.ask(question := self._question(rng, turns, calls=kind == "call"))
            assert said.tokens and (said.arguments or not question.calls or said.tokens == question.max_tokens), said
            self.answers.append((question, said))
            self._count(f"by {question.way}")
            self._count("with images", any(turn.image is not None for turn in question.turns))
            self._count("cached after a sleep", kind == "reply after a sleep" and cached > 0)
            if not question.calls:
                turns[:] = [*question.turns, Turn("assistant", said.text or "-")] * (len(turns) < MOST_TURNS)

    def _question(self, rng: random.Random, turns: list[Turn], calls: bool) -> Question:
        text = " ".join([PRIVATE, *rng.choices(WORDS, k=rng.randint(5, 40))])
        turn = Turn("user", text, rng.getrandbits(32) if self._args.sees and rng.random() < 0.15 else None)
        sampling = 200 if calls else rng.randint(4, 48), rng.choice([0, 0.7]), rng.getrandbits(31)
        return Question(rng.choice(WAYS), (*turns, turn), rng.random() < 0.5, calls, *sampling)

    def _await(self, fault: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + IDLE_SECONDS + 120
        while not condition():
            if time.monotonic() > deadline:
                return self.faults.append(fault)
            time.sleep(0.5)
        return None

    def _count(self, what: str, amount: int = 1) -> None:
        with self._counting:
            self.counts[what] += amount

    def _private_mib(self) -> float:
        """Without the pages of files, which the system may drop at any time, and so hide a leak."""
        memory = self._server.process.memory_info()
        return (memory.rss - memory.shared) / 2**20

    def _cpu_seconds(self) -> float:
        return time.process_time() + sum(self._server.process.cpu_times()[:2])


def growth(levels: list[Level]) -> Iterator[tuple[str, float, float, bool]]:
    """The second quarter of the rounds against the last. In the first, caches and pools still fill."""
    quarter = max(1, len(levels) // 4)
    for name, values, slack in zip(Level._fields, zip(*levels, strict=True), SLACK, strict=True):
        early = median(values[quarter : 2 * quarter] or values)
        late = median(values[-quarter:])
        yield name, early, late, late > slack * early


def faults_in(log: str) -> Iterator[str]:
    """The log also knows of errors whose clients had hung up."""
    failed = re.compile(rf"status=(5\d\d|INTERNAL|UNAVAILABLE)|Traceback|error:|skipping|cannot|{PRIVATE}")
    return (f"in the log: {line}" for line in log.splitlines() if failed.search(line))


def tiny_files(folder: Path) -> tuple[Path, Path]:
    """A hybrid model with MTP, and its projector."""
    from tests import tiny_drafters, tiny_vision

    model = tiny_vision.with_markers(tiny_drafters.files_in(folder)("hybrid-mtp"), folder / "model.gguf")
    return model, tiny_vision.files_in(folder)()[1]


def model_flags(model: Path, projector: Path | None) -> list[object]:
    """Returns the flags for conversations of CONTEXT tokens, which is more than the tiny model's trained length."""
    flags: list[object] = ["-c", CONTEXT, "--override-kv", length_override(read_header(model), CONTEXT)]
    if projector:
        flags += ["--mmproj", projector, "--image-max-tokens", 64]
    return flags


def run(args: argparse.Namespace, flags: list[object], folder: Path) -> list[str]:
    """Gives the faults."""
    model, projector = (args.model, args.mmproj) if args.model else tiny_files(folder)
    args.sees = bool(projector)
    budget = args.save_mib or SAVE_MIB["other" if args.model else "tiny"]
    flags = [*model_flags(model, projector), "-t", args.threads, *flags]
    sleepy = "--sleep-idle-seconds", IDLE_SECONDS, "--slot-save-path", folder / "saved", "--slot-save-size", budget
    with serving(model, "-np", args.slots, "--cache-ram", budget, *sleepy, *flags, log=folder / "log") as server:
        soak = Soak(server, args, folder / "saved")
        began = time.monotonic()
        while ((minutes := (time.monotonic() - began) / 60) < args.minutes or len(soak.levels) < 2) and not soak.faults:
            try:
                soak.round()
            except Exception as error:
                soak.faults.append(f"between rounds: {type(error).__name__}: {error}")
            else:
                levels = ", ".join(f"{name} {value:.0f}" for name, value in soak.levels[-1]._asdict().items())
                print(f"minute {minutes:.1f}: {len(soak.answers)} replies, {levels}", file=sys.stderr, flush=True)
        share = soak.share
        server.process.terminate()
        if status := server.process.wait(180):
            soak.faults.append(f"SIGTERM ended it with the status {status}")
    if faults := [*soak.faults, *faults_in((folder / "log").read_text())]:
        return faults

    sample = random.Random(args.seed).sample(soak.answers, min(args.samples, len(soak.answers)))
    with serving(model, *flags, "-np", 1, "--spec-type", "none", "--no-cache-prompt") as server:
        lone = Clients(server)
        faults = [f"{q}: {said}, but alone {alone}" for q, said in sample if (alone := lone.ask(q)[0]) != said]
    rows = {"Minutes": f"{minutes:.1f}, at {share:.2f} of a processor"}
    rows["Traffic"] = ", ".join(f"{name}: {count}" for name, count in sorted(soak.counts.items()))
    rows["Replies equal to a lone run's"] = f"{len(sample) - len(faults)} of {len(sample)}"
    rows["Most MiB on disk"] = f"{soak.most_disk:.1f} of {budget}"
    for name, early, late, has_grown in growth(soak.levels):
        rows[f"`{name}`, second and last quarter"] = f"{early:.0f}, {late:.0f}"
        faults += [f"{name} has grown from {early:.0f} to {late:.0f}"] * has_grown
    print("| What | Result |\n|---|---|", *(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")
    faults += ["the folder has outgrown its budget"] * (soak.most_disk > budget)
    return faults + ["no conversation has outlasted a sleep"] * (not soak.counts["cached after a sleep"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--acts", type=int, default=8, help="of each client between two sleeps")
    parser.add_argument("--share", type=float, default=1 / 3, help="processors for the server and the clients together")
    parser.add_argument("--model", type=Path, help="a GGUF file, in place of the tiny one")
    parser.add_argument("--mmproj", type=Path, help="that model's projector; without one, no images are sent")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--slots", type=int, default=4)
    parser.add_argument("--save-mib", type=int, help="the budget on disk, and that of --cache-ram")
    parser.add_argument("--samples", type=int, default=300, help="replies that are asked for again, alone")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = run(args, list(flags), Path(folder))
    if faults:
        sys.exit("\n".join([f"FAILED, with {len(faults)} faults:", *(fault[:2000] for fault in faults[:20])]))
    print("PASSED")


if __name__ == "__main__":
    main()
