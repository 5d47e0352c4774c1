"""`jinfer batch` answers a file of requests, and resumes where an earlier run stopped."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinfer.cli import launch
from jinfer.cli.flags import Parser
from jinfer.errors import RequestError
from jinfer.options.declare import SWITCH, Kind, OptionGroup, option, require
from jinfer.serving.batch.lines import read_lines
from jinfer.serving.batch.results import open_results

log = logging.getLogger(__name__)

REPORT_SECONDS = 10  # between lines of progress, where there is no terminal for a bar


def _check_shard(value: Any) -> tuple[int, int]:
    index, count = map(int, value.split("/"))
    return require(count > 0 and 0 <= index <= count, (index % count, count))


@dataclass(frozen=True)
class Job(OptionGroup):
    """Batch"""

    shard: tuple[int, int] | None = option(
        None, Kind("I/N, with I from 0 to N", _check_shard), "answer line I and every Nth after it; 0/N is N/N"
    )
    mix_settings: bool = option(
        False, SWITCH, "resume even if the output has results of another model or other options"
    )


GROUPS = Job, *launch.GROUPS


def run(arguments: list[str]) -> None:
    parser = Parser("batch", "Answers a file of requests. Run it again to resume.", GROUPS)
    parser.usage = "%(prog)s -m MODEL IN.jsonl OUT.jsonl [options]"
    parser.add_argument("source", metavar="IN.jsonl", type=Path, nargs="?", help="one request a line")
    parser.add_argument("out", metavar="OUT.jsonl", type=Path, nargs="?", help="one result a line, as each ends")
    keywords = parser.keywords(arguments)
    source = keywords.pop("source")
    out = keywords.pop("out")
    job = Job().take(keywords)
    index, count = job.shard or (0, 1)
    launcher = launch.Launcher(keywords)
    if launcher.print_info_if_asked():
        return
    if out is None:
        parser.error("name the input and the output")
    ids = set()
    lines = []
    for line in read_lines(source):
        ids.add(line.id)
        if line.number % count == index:
            lines.append(line)
    if out.is_file() and out.samefile(source):
        raise RequestError(f"{out}: the output must not be the input")

    with open_results(out, ids) as results:
        left = [line for line in lines if line.id not in results.failed]
        if len(left) < len(lines):
            log.info("%s already answers %d of the %d lines", out, len(lines) - len(left), len(lines))
        for other in results.models - {launcher.model_name}:
            log.warning("%s has results from the model %r, and they are kept", out, other)
        if left:
            from jinfer.serving.batch.runner import run_batch
            from jinfer.serving.batch.settings import settings_of

            if results.earlier_settings and not job.mix_settings:
                _refuse_other_settings(launcher, out, results.earlier_settings)
            input_processor = launcher.start()
            input_processor.refuses_images = True  # a line's error is seen, and its author can mend the line
            plan = input_processor.engine.plan
            results.settings = settings_of(launcher, plan.header, plan.projector)
            with _progress(len(lines) - len(left), len(lines)) as advance:
                asyncio.run(run_batch(input_processor, launcher.model_name, left, results, advance))
            input_processor.engine.close()
    log.info("%d lines answered, %d of them with an error", len(lines), sum(results.failed[line.id] for line in lines))


def _refuse_other_settings(launcher: launch.Launcher, out: Path, earlier_settings: list[dict[str, Any]]) -> None:
    """Refuses to resume with other settings. It reads only headers and samples of tensors, and loads no model."""
    from jinfer.loading import find_header, find_projector
    from jinfer.serving.batch.settings import differences, settings_of

    header = find_header(launcher.options.model)
    settings = settings_of(launcher, header, find_projector(launcher.options.model, launcher.options.engine, header))
    for earlier in earlier_settings:
        changes = "; ".join(differences(earlier, settings))
        if changes:
            raise RequestError(
                f"{out} has results that were made with other settings ({changes}); "
                "use those, name another output, or add --mix-settings"
            )


@contextlib.contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    reported = 0.0
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("Answering", total=total, completed=done)

        def advance() -> None:
            nonlocal reported
            bar.advance(task)
            if bar.disable and time.monotonic() > reported + REPORT_SECONDS:
                reported = time.monotonic()
                log.info("%d of %d lines", bar.tasks[0].completed, total)

        yield advance
