"""How each coding agent is set up and driven. Only the server's address differs from its default settings."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.agents.model import ANSWER, call

ESCAPE = "\x1b"  # it closes an advertisement, if there is one
ENTER = "\r"
TAB = "\t"
NOTES = "The tests must be fixed."
IMAGE = "<|vision_start|>"


@dataclass(frozen=True)
class Step:
    """One run of the program, and the model's replies to it."""

    name: str
    arguments: Sequence[str]
    replies: Sequence[str] = (ANSWER,)
    adds: Sequence[str] = ()  # what it must add to the prompt
    keys: Sequence[str] = ()  # if there are any, it runs in a terminal, where they are typed
    is_new: bool = False  # it starts another conversation


@dataclass(frozen=True)
class Session:
    steps: Iterable[Step]
    variables: Mapping[str, str] = field(default_factory=dict)


def _tool_loop(shell: Callable[[str], str], read_image: str) -> list[str]:
    """Gives a call, two parallel calls after some text, a call whose result is an image, and an answer."""
    return [shell("ls"), f"I will read them.\n\n{shell('cat notes.txt')}\n{shell('pwd')}", read_image, ANSWER]


def codex(url: str, project: Path) -> Session:
    provider = f'model_providers.jinfer={{name="jinfer",base_url="{url}/v1"}}'
    run = ["exec", "-m", "local", "-c", "model_provider=jinfer", "-c", provider]
    resume = ["resume", "--last"]
    loop = _tool_loop(lambda line: call("exec_command", cmd=line), call("view_image", path=f"{project}/discs.png"))
    steps = [
        Step("tool loop", [*run, "What do the notes say?"], loop, adds=[NOTES, IMAGE]),
        Step("resume", [*run, *resume, "Are you sure?"]),
        Step("attachment", [*run, *resume, "And this?", "--image", "discs.png"], adds=[IMAGE]),
        Step("mode", [*run, "--sandbox", "workspace-write", *resume, "Go on."], adds=["workspace-write"]),
    ]
    return Session(steps)


def claude(url: str, project: Path) -> Session:
    loop = _tool_loop(lambda line: call("Bash", command=line), call("Read", file_path=f"{project}/discs.png"))
    read_notes = call("Read", file_path=f"{project}/notes.txt")
    edit = call("Edit", file_path=f"{project}/notes.txt", old_string="must be", new_string="are")
    read_pdf = call("Read", file_path=f"{project}/discs.pdf")
    resume = ["--print", "--continue"]
    steps = [
        Step("tool loop", ["--print", "What do the notes say?"], loop, adds=[NOTES, IMAGE]),
        Step("resume", [*resume, "Are you sure?"]),
        Step("attachment", [*resume, "And @discs.png ?"], [read_pdf, ANSWER], adds=[IMAGE, "PDF file read"]),
        Step("mode", [*resume, "--permission-mode", "plan", "Make a plan."], adds=["Plan mode"]),
        Step("mode back", [*resume, "--permission-mode", "acceptEdits", "Go on."], [read_notes, edit, ANSWER]),
    ]
    return Session(steps, {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"})


def opencode(url: str, project: Path) -> Session:
    model = {"modalities": {"input": ["text", "image"], "output": ["text"]}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"local": model}}
    config = {"provider": {"jinfer": provider}, "model": "jinfer/local"}
    loop = _tool_loop(lambda line: call("bash", command=line), call("read", filePath=f"{project}/discs.png"))
    edit = call("edit", filePath=f"{project}/notes.txt", oldString="must be", newString="are")
    resume = ["run", "--continue"]
    steps = [
        Step("tool loop", ["run", "What do the notes say?"], loop, adds=[NOTES, IMAGE]),
        Step("resume", [*resume, "Are you sure?"]),
        Step(
            "attachment", [*resume, "And these?", "--file", "discs.png", "discs.pdf", "notes.txt"], adds=[NOTES, IMAGE]
        ),
        Step(
            "mode",
            [*resume, "--agent", "plan", "Make a plan."],
            [call("bash", command="ls"), ANSWER],
            adds=["Plan Mode"],
        ),
        Step("mode back", [*resume, "--agent", "build", "Go on."], [edit, ANSWER]),
    ]
    return Session(steps, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def cline(url: str, project: Path) -> Session:
    read_image = call("read_files", files=[{"path": f"{project}/discs.png"}])
    loop = _tool_loop(lambda line: call("run_commands", commands=[line]), read_image)
    edit = call("editor", path=f"{project}/plan.txt", new_text="Fix the tests.")
    submit = call("submit_and_exit", summary=ANSWER, verified=True)

    def steps() -> Iterator[Step]:
        yield Step("setup", ["auth", "openai-compatible", "-b", f"{url}/v1", "-k", "none", "-m", "local"], [])
        yield Step("unattended", ["Write a plan."], [edit, ANSWER, submit])
        yield Step("tool loop", [], loop, adds=[IMAGE], keys=[ESCAPE, "What do the notes say?", ENTER], is_new=True)
        sessions = (project.parent / ".cline/data/sessions").glob("*/")
        resume = ["--id", max((session.name for session in sessions), default="none")]
        yield Step("resume", resume, keys=[ESCAPE, "Are you sure?", ENTER])
        yield Step("attachment", resume, adds=[NOTES, IMAGE], keys=[ESCAPE, "And @./discs.png @./notes.txt ?", ENTER])
        yield Step("mode", resume, adds=["to plan mode"], keys=[ESCAPE, TAB, "Make a plan.", ENTER])

    return Session(steps())


PROGRAMS = {"codex": codex, "claude": claude, "opencode": opencode, "cline": cline}
