"""Runs every test, and reaches the verdicts. This process touches no driver, so it outlives any that crashes."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jinfer.backends.isolation import Result, run_apart
from jinfer.devices.names import HOST
from jinfer.doctor.tasks import Task
from jinfer.doctor.verdicts import GOOD, Verdict, describe, judge
from jinfer.errors import RequestError

PROGRAM = "jinfer.doctor.worker"
GRACE = 180  # seconds that a test may take beyond its own, to start and compile
_SLOWEST = 50 << 20  # bytes a second, for one round of the memory test
_TESTS = "start", "memory", "arithmetic", "bandwidth", "transfers", "kernels"


def list_gpus(names: Sequence[str]) -> Result:
    """It has the "labels" of the GPUs that --device means, by their names, unless a driver fails."""
    [result] = _run([Task("survey", names, ())], {})
    if result.get("refused"):
        raise RequestError(result["skipped"])
    return result


@dataclass(frozen=True)
class DiagnosticRunner:
    seconds: float  # for each device
    memory: int | None  # bytes
    say: Callable[[str], None]

    def verdicts(self, gpus: Result) -> dict[str, Verdict]:
        """By label. Links are tested only between GPUs that work alone, so that a bad one casts no doubt on others."""
        labels, verdicts, architectures = {HOST: HOST, **gpus.get("labels", {})}, {}, {}
        for name, label in labels.items():
            results = self._examine(name, label)
            verdicts[name] = judge(results)
            if name != HOST and verdicts[name].word in (GOOD, "software"):
                architectures[name] = results["start"]["architecture"]
        verdicts.update(self._examine_links(architectures))
        if verdicts[HOST].word == "bad":
            doubt = "; but the host, which checks its results, is bad"
            verdicts |= {name: Verdict(v.word, v.reason + doubt) for name, v in verdicts.items() if name != HOST}
        if "labels" not in gpus:
            cause = gpus.get("error") or gpus["skipped"]
            labels["gpus"], verdicts["gpus"] = "The GPUs", Verdict("untested", f"they cannot be listed: {cause}")
        return {label: verdicts[name] for name, label in labels.items()}

    def _examine(self, name: str, label: str) -> dict[str, Result]:
        self.say(f"\n{label}\n")
        tests, results = [(test, [name]) for test in _TESTS if (test, name) != ("transfers", HOST)], {}
        for task, result in self._shown(tests, [name]):
            results[task.test] = result
            if "summary" not in results["start"]:
                break
        return results

    def _examine_links(self, architectures: Mapping[str, str]) -> Iterator[tuple[str, Verdict]]:
        if len(names := list(architectures)) < 2:
            return
        from jinfer.devices.link import NO_PEERS  # with JAX, which is now known to load

        self.say("\nLinks\n")
        results = list(self._shown([("copies", pair) for pair in itertools.permutations(names, 2)], names))
        for architecture in dict.fromkeys(architectures.values()):  # a sum is one program, for GPUs that are alike
            if len(group := [name for name in names if architectures[name] == architecture]) > 1:
                results += self._shown([("sums", group)], group)
                if "error" in results[-1][1] and not NO_PEERS.keys() & os.environ.keys():
                    self.say("  again, through host memory, with NCCL_P2P_DISABLE=1:\n")
                    [(_, again)] = self._shown([("sums", group)], group, NO_PEERS)
                    results[-1][1]["advice"] = "; NCCL_P2P_DISABLE=1 cures that" if "summary" in again else ""
        for task, result in reversed(results):  # the first failure has the last word
            for name in () if "summary" in result else task.devices:
                word, how = ("bad link", "fail") if "error" in result else ("untested", "were skipped")
                yield name, Verdict(word, f"it works alone, but the {_title(task)} {how}{result.get('advice', '')}")

    def _shown(
        self, tests: Sequence[tuple[str, Sequence[str]]], started: Sequence[str], variables: Mapping[str, str] = {}
    ) -> Iterator[tuple[Task, Result]]:
        """A test is named before it starts, in case it stops the machine."""
        tasks = [Task(test, devices, started, self.seconds, self.memory) for test, devices in tests]
        with contextlib.closing(_run(tasks, variables)) as results:
            for task in tasks:
                self.say(f"  {_title(task):<10}  ")
                result = next(results)
                self.say(describe(result) + "\n")
                yield task, result


def _run(tasks: Sequence[Task], variables: Mapping[str, str]) -> Generator[Result, None, None]:
    seconds, arguments = GRACE + tasks[0].seconds + (tasks[0].memory or 0) / _SLOWEST, list(map(json.dumps, tasks))
    with contextlib.closing(run_apart(PROGRAM, arguments, seconds, {**os.environ, **variables})) as results:
        yield from (result for _, result in results)


def _title(task: Task) -> str:
    if task.test == "copies":
        return "copies from {} to {}".format(*task.devices)
    return f"sums over {' and '.join(task.devices)}" if task.test == "sums" else task.test
