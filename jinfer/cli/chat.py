"""`jinfer chat` holds a conversation. The reply goes to standard output, and all else to standard error."""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinfer
from jinfer.cli import devices
from jinfer.cli.flags import Parser
from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.options.declare import TEXT, Kind, OptionGroup, option
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.text.files import read_text

Message = dict[str, Any]

IMAGE_COMMAND = "/image"
FILES = Kind("a path", lambda paths: tuple(map(TEXT.check, paths)), repeats=True)


@dataclass(frozen=True)
class Input(OptionGroup):
    """Input"""

    prompt: str | None = option(None, TEXT, "reply to this and end; without it, each input line is a turn", "-p")
    file: str | None = option(None, TEXT, "reply to this file's text and end", "-f")
    system_prompt: str | None = option(None, TEXT, "the system message", "-sys")
    image: tuple[str, ...] = option((), FILES, "an image that goes before the first message; repeat it for several")


GROUPS = Input, ModelOptions, EngineOptions, DraftOptions, *devices.GROUPS, ChatOptions, Sampling


def run(arguments: list[str]) -> None:
    keywords = Parser("chat", "Gives one reply, or holds a conversation.", GROUPS).keywords(arguments)
    if devices.Listing().take(keywords).print_if_asked():
        return
    given = Input().take(keywords)
    if given.prompt is not None and given.file is not None:
        raise RequestError("give --prompt or --file, not both")
    prompt = given.prompt if given.file is None else read_text(given.file).removesuffix("\n")
    images = list(map(_image, given.image))
    if given.file is not None and not prompt and not images:
        raise RequestError(f"{given.file}: the prompt is empty")
    llm = jinfer.LLM(**keywords)
    messages: list[Message] = []
    if given.system_prompt is not None:
        messages.append({"role": "system", "content": given.system_prompt})
    at_a_terminal = prompt is None and sys.stdin.isatty()
    turns = _turns(at_a_terminal) if prompt is None else [prompt]
    for text in turns:
        try:
            command, _, path = text.strip().partition(" ")
            if prompt is None and command == IMAGE_COMMAND:
                images.append(_image(_typed_path(path.strip())))
                print(f"[images for the next message: {len(images)}]", file=sys.stderr)
                continue
            question = {"role": "user", "content": [*images, {"type": "text", "text": text}]}
            images = []
            messages += [question, _answer(llm, [*messages, question])]
        except RequestError as error:
            if not at_a_terminal:
                raise
            print(f"jinfer: error: {error}", file=sys.stderr)  # the conversation so far is kept


def _image(path: str) -> dict[str, Any]:
    """Reads an image now, so that a mistake shows at once and later turns do not depend on the file."""
    from jinfer.multimodal.reading import InputImage

    return {"type": "image", "image": InputImage(path, "the image", opens_files=True).content}


def _typed_path(text: str) -> str:
    """Unquotes a path, since a terminal quotes or escapes the name of a file that is dropped on it."""
    if not text:
        raise RequestError(f"{IMAGE_COMMAND} needs the path of an image")
    with contextlib.suppress(ValueError, OSError):
        words = shlex.split(text)
        if len(words) == 1 and not Path(text).exists():
            return words[0]
    return text


def _turns(at_a_terminal: bool) -> Iterator[str]:
    if at_a_terminal:
        import readline  # noqa: F401  (gives input() editing and history, and lines of any length)

        print(
            f"Type a message, or {IMAGE_COMMAND} FILE to put an image before it. Ctrl-D ends the conversation.",
            file=sys.stderr,
        )
    else:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    while True:
        try:
            line = input("> " if at_a_terminal and sys.stdout.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _answer(llm: "jinfer.LLM", messages: list[Message]) -> Message:
    """Prints a reply as it is generated, and returns it as a message."""
    thinking = False
    for delta in llm.stream(messages):
        if delta.reasoning:
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
            thinking = True
        if thinking and delta.text:
            print("\n", file=sys.stderr)
            thinking = False
        print(delta.text, end="", flush=True)
    print(flush=True)
    assert delta.reply
    timings = delta.reply.timings
    note = "; cut at the token limit" if delta.finish_reason == "length" else ""
    drafts = f", {timings.draft_n_accepted} of {timings.draft_n} drafted tokens accepted" if timings.draft_n else ""
    print(
        f"[prompt: {timings.cache_n} tokens cached, {timings.prompt_n} computed, {timings.prompt_per_second:.1f}/s; "
        f"reply: {timings.predicted_n} tokens, {timings.predicted_per_second:.1f}/s{drafts}{note}]",
        file=sys.stderr,
    )
    return delta.reply.message
