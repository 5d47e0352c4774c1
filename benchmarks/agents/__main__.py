"""Runs real coding agents against the server, and reports errors and the old tokens that each turn computed again.

It runs those of codex, claude, opencode and cline that are on PATH, and needs a network with only loopback.
"""

import argparse
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks.agents.model import ScriptedPrompter, start_tiny_engine
from benchmarks.agents.programs import NOTES, PROGRAMS, Step
from benchmarks.agents.reuse import reuse_of
from benchmarks.agents.running import run_in_terminal, run_to_end
from jinfer.engine.engine import Engine
from jinfer.serving import access_log
from tests.serving.http.support import running

Row = tuple[list[object], list[str]]  # a line of the table, and its faults


class FailedRequests(logging.Handler):
    """Collects the server's log lines for requests that failed, since an agent may retry them in silence."""

    def __init__(self) -> None:
        super().__init__()
        self._failures: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._failures += re.findall(r"method=POST (route=\S+ .*status=[45]\d\d \S+)", record.getMessage())

    def take(self) -> list[str]:
        failures = list(dict.fromkeys(self._failures))
        self._failures.clear()
        return failures


def make_project(folder: Path) -> Path:
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    (folder / "notes.txt").write_text(NOTES)
    for name in ("discs.png", "discs.pdf"):
        Image.radial_gradient("L").convert("RGB").save(folder / name)
    return folder


def converse(name: str, engine: Engine, template: Path, home: Path, failed: FailedRequests) -> Iterator[Row]:
    """Takes one agent through its steps. Its output and each turn's messages and prompt are left in `home`."""
    project = make_project(home / "project")
    log = home / "output.log"
    input_processor = ScriptedPrompter(engine, {"chat_template_file": template})
    with running(engine) as server:
        server.service.set_ready(input_processor)
        session = PROGRAMS[name](server.url, project)
        variables = {"PATH": os.environ["PATH"], "HOME": str(home), **session.variables}
        for step in session.steps:
            first = len(input_processor.turns)
            input_processor.replies.clear()
            input_processor.replies.extend(step.replies)
            command = [name, *step.arguments]
            if step.keys:
                errors = run_in_terminal(
                    command, variables, project, log, step.keys, lambda: input_processor.has_said_all
                )
            else:
                errors = run_to_end(command, variables, project, log)
            errors += shortfalls(step, input_processor, first)
            for index in range(first, len(input_processor.turns)):
                turn = input_processor.turns[index]
                (home / f"{index}.json").write_text(json.dumps(turn.chat.messages, indent=1))
                (home / f"{index}.txt").write_text(input_processor.tokenizer.decode(turn.tokens, special=True))
                cells, faults = measure(input_processor, index, is_new=index == 0 or (step.is_new and index == first))
                yield [name, step.name, index, *cells], faults
            if errors := errors + failed.take():
                yield [name, step.name, "", "", "", ""], errors


def shortfalls(step: Step, input_processor: ScriptedPrompter, first: int) -> list[str]:
    """Lists what the step should have done and did not. `first` is the index of its first turn."""
    count = len(input_processor.turns) - first
    if count != len(step.replies):
        return [f"{count} turns instead of {len(step.replies)}"]
    if not step.adds:
        return []
    before = input_processor.tokenizer.decode(input_processor.turns[first - 1].tokens, special=True) if first else ""
    after = input_processor.tokenizer.decode(input_processor.turns[-1].tokens, special=True)
    return [f"{text} did not reach the model" for text in step.adds if after.count(text) <= before.count(text)]


def measure(input_processor: ScriptedPrompter, index: int, *, is_new: bool) -> Row:
    turn = input_processor.turns[index]
    if not turn.builder.reply:
        return ["", "", ""], ["the reply did not end"]
    usage = turn.builder.reply.usage
    if is_new:
        return [usage.prompt_tokens, "", "starts"], []
    reuse = reuse_of(input_processor.turns[index - 1], turn, usage.cached_tokens, input_processor)
    return [usage.prompt_tokens, reuse.recomputed, reuse.change], ["too much recomputed"] if reuse.is_fault else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("template", type=Path, help="a chat template of Qwen3.5 or later")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS), help="the agents to run")
    args = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run this where only loopback exists, as docs/contributing/testing.md shows")
    names = list(filter(shutil.which, args.only))
    if not names:
        parser.error(f"none of {', '.join(args.only)} is on PATH")
    failed = FailedRequests()
    access_log.log.addHandler(failed)
    access_log.log.setLevel(logging.INFO)
    folder = Path(tempfile.mkdtemp(prefix="jinfer-agents-"))
    engine = start_tiny_engine(folder)
    print(f"The agents' output and prompts are in {folder}.\n")
    print("| Agent | Step | Turn | Prompt | Recomputed | Change | Errors |\n|---|---|--:|--:|--:|---|---|")
    has_failed = False
    try:
        for name in names:
            for cells, faults in converse(name, engine, args.template, folder / name, failed):
                print("|", " | ".join(map(str, [*cells, "; ".join(faults)])), "|", flush=True)
                has_failed |= bool(faults)
    finally:
        engine.close()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
