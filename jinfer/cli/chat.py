"""`jinfer chat`: the reply goes to standard output, and all else to standard error."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import jinfer
from jinfer.cli import devices
from jinfer.cli.flags import Parser
from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.options.declare import TEXT, Group, option
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.text.files import read_text


@dataclass(frozen=True)
class Input(Group):
    """Input"""

    prompt: str | None = option(None, TEXT, "reply to this and end; without it, each input line is a turn", "-p")
    file: str | None = option(None, TEXT, "reply to this file's text and end", "-f")
    system_prompt: str | None = option(None, TEXT, "the system message", "-sys")


GROUPS = Input, ModelOptions, EngineOptions, DraftOptions, *devices.GROUPS, ChatOptions, Sampling


def run(arguments: list[str]) -> None:
    keywords = Parser("chat", "Gives one reply, or holds a conversation.", GROUPS).keywords(arguments)
    if devices.Listing().take(keywords).answer():
        return
    given = Input().take(keywords)
    if given.prompt is not None and given.file is not None:
        raise RequestError("give --prompt or --file, not both")
    prompt = given.prompt if given.file is None else read_text(given.file).removesuffix("\n")
    llm = jinfer.LLM(**keywords)
    messages = [] if given.system_prompt is None else [{"role": "system", "content": given.system_prompt}]
    at_a_terminal = prompt is None and sys.stdin.isatty()
    for text in _turns(at_a_terminal) if prompt is None else [prompt]:
        turn = [{"role": "user", "content": text}]
        try:
            turn.append(_answer(llm, messages + turn))
        except RequestError as error:
            if not at_a_terminal:
                raise
            print(f"jinfer: error: {error}", file=sys.stderr)  # the conversation so far is kept
        else:
            messages += turn


def _turns(at_a_terminal: bool) -> Iterator[str]:
    if at_a_terminal:
        import readline  # noqa: F401  (gives input() editing and history, and lines of any length)

        print("Type a message. Ctrl-D ends the conversation.", file=sys.stderr)
    else:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    while True:
        try:
            line = input("> " if at_a_terminal and sys.stdout.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _answer(llm: "jinfer.LLM", messages: list[dict[str, str]]) -> dict[str, str]:
    thinking = False
    for delta in llm.stream(messages):
        print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if (thinking or delta.reasoning) and delta.text:
            print("\n", file=sys.stderr)
        thinking = (thinking or bool(delta.reasoning)) and not delta.text
        print(delta.text, end="", flush=True)
    print(flush=True)
    assert delta.reply
    timings, note = delta.reply.timings, "; cut at the token limit" if delta.finish_reason == "length" else ""
    drafts = f", {timings.draft_n_accepted} of {timings.draft_n} drafted tokens accepted" if timings.draft_n else ""
    print(
        f"[prompt: {timings.cache_n} tokens cached, {timings.prompt_n} computed, {timings.prompt_per_second:.1f}/s; "
        f"reply: {timings.predicted_n} tokens, {timings.predicted_per_second:.1f}/s{drafts}{note}]",
        file=sys.stderr,
    )
    return delta.reply.message
