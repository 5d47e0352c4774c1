"""Runs every test in worker processes. This process touches no driver, so it outlives any that crashes."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jinfer.backends.isolation import Result, run_apart
from jinfer.devices.names import HOST
from jinfer.doctor.tasks import Task
from jinfer.doctor.verdicts import GOOD, Verdict, describe, judge
from jinfer.errors import RequestError

WORKER_MODULE = "jinfer.doctor.worker"
GRACE_SECONDS = 180  # What a test may take beyond its own time, to start and compile.
_MIN_MEMORY_RATE = 50 << 20  # The bytes a second that one round of the memory test must reach.
_TESTS = "start", "memory", "arithmetic", "bandwidth", "transfers", "kernels"


def list_gpus(names: Sequence[str]) -> Result:
    """Returns a result whose "labels" describe the GPUs that --device selects, by name, unless a driver fails."""
    [result] = _run_worker([Task("survey", names, ())], {})
    if result.get("refused"):
        raise RequestError(result["skipped"])
    return result


@dataclass(frozen=True)
class DiagnosticRunner:
    """Tests the host, each GPU and the links between the GPUs, and reports each result as it comes."""

    seconds: float  # For each device.
    memory: int | None  # The most bytes to test on a device.
    report: Callable[[str], None]

    def verdicts(self, gpus: Result) -> dict[str, Verdict]:
        """Runs all tests, and returns each device's verdict by its label. `gpus` comes from `list_gpus`.

        Links are tested only between GPUs that work alone, so that a bad GPU casts no doubt on the others.
        """
        labels = {HOST: HOST, **gpus.get("labels", {})}
        verdicts = {}
        architectures = {}
        for name, label in labels.items():
            results = self._test_device(name, label)
            verdicts[name] = judge(results)
            if name != HOST and verdicts[name].word in (GOOD, "software"):
                architectures[name] = results["start"]["architecture"]
        verdicts.update(_link_verdicts(self._test_links(architectures)))
        if verdicts[HOST].word == "bad":
            doubt = "; but the host, which checks its results, is bad"
            verdicts |= {name: Verdict(v.word, v.reason + doubt) for name, v in verdicts.items() if name != HOST}
        by_label = {label: verdicts[name] for name, label in labels.items()}
        if "labels" not in gpus:
            cause = gpus.get("error") or gpus["skipped"]
            by_label["The GPUs"] = Verdict("untested", f"they cannot be listed: {cause}")
        return by_label

    def _test_device(self, name: str, label: str) -> dict[str, Result]:
        self.report(f"\n{label}\n")
        tests = [(test, [name]) for test in _TESTS if (test, name) != ("transfers", HOST)]
        results = {}
        for task, result in self._run_tests(tests, [name]):
            results[task.test] = result
            if "summary" not in results["start"]:
                break
        return results

    def _test_links(self, architectures: Mapping[str, str]) -> list[tuple[Task, Result]]:
        names = list(architectures)
        if len(names) < 2:
            return []
        from jinfer.devices.link import NO_P2P  # This imports JAX, which is now known to load.

        self.report("\nLinks\n")
        results = list(self._run_tests([("copies", pair) for pair in itertools.permutations(names, 2)], names))
        for architecture in dict.fromkeys(architectures.values()):  # An all-reduce needs GPUs of one architecture.
            group = [name for name in names if architectures[name] == architecture]
            if len(group) < 2:
                continue
            [(task, result)] = self._run_tests([("sums", group)], group)
            if "error" in result and "NCCL_P2P_DISABLE" not in os.environ:
                self.report("  again, through host memory, with NCCL_P2P_DISABLE=1:\n")
                [(_, retry)] = self._run_tests([("sums", group)], group, NO_P2P)
                if "summary" in retry:
                    result["advice"] = "; NCCL_P2P_DISABLE=1 cures that"
            results.append((task, result))
        return results

    def _run_tests(
        self, tests: Sequence[tuple[str, Sequence[str]]], started: Sequence[str], variables: Mapping[str, str] = {}
    ) -> Iterator[tuple[Task, Result]]:
        """Runs tests in a worker. Each is reported before it starts, in case it stops the machine."""
        tasks = [Task(test, devices, started, self.seconds, self.memory) for test, devices in tests]
        with contextlib.closing(_run_worker(tasks, variables)) as results:
            for task in tasks:
                self.report(f"  {_title(task):<10}  ")
                result = next(results)
                self.report(describe(result) + "\n")
                yield task, result


def _link_verdicts(results: Iterable[tuple[Task, Result]]) -> dict[str, Verdict]:
    """Returns a verdict for each GPU that was in a link test that did not pass. The first such test decides."""
    verdicts: dict[str, Verdict] = {}
    for task, result in results:
        if "summary" in result:
            continue
        if "error" in result:
            verdict = Verdict("bad link", f"it works alone, but the {_title(task)} fail{result.get('advice', '')}")
        else:
            verdict = Verdict("untested", f"it works alone, but the {_title(task)} were skipped")
        for name in task.devices:
            verdicts.setdefault(name, verdict)
    return verdicts


def _run_worker(tasks: Sequence[Task], variables: Mapping[str, str]) -> Generator[Result, None, None]:
    seconds = GRACE_SECONDS + tasks[0].seconds + (tasks[0].memory or 0) / _MIN_MEMORY_RATE
    arguments = [json.dumps(task) for task in tasks]
    with contextlib.closing(run_apart(WORKER_MODULE, arguments, seconds, {**os.environ, **variables})) as results:
        yield from (result for _, result in results)


def _title(task: Task) -> str:
    if task.test == "copies":
        return "copies from {} to {}".format(*task.devices)
    return f"sums over {' and '.join(task.devices)}" if task.test == "sums" else task.test
