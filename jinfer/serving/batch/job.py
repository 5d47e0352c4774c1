"""Answering lines: enough at once to keep every slot busy, in the order that reuses most prefixes."""

import asyncio
from collections.abc import Callable, Iterable

from jinfer.engine.prompts import Prompter
from jinfer.errors import JinferError, RequestError, UnavailableError
from jinfer.serving.batch.lines import CHAT, COMPLETIONS, RESPONSES, Line, request_of
from jinfer.serving.batch.results import Results
from jinfer.serving.dialects.answer import Answer
from jinfer.serving.dialects.chat import ChatCompletion
from jinfer.serving.dialects.completions import TextCompletion
from jinfer.serving.dialects.errors import describe
from jinfer.serving.dialects.fields import parse
from jinfer.serving.dialects.responses import Response

_ANSWERS = {CHAT: ChatCompletion, COMPLETIONS: TextCompletion, RESPONSES: Response}


async def answer_lines(
    prompter: Prompter, model: str, lines: Iterable[Line], results: Results, advance: Callable[[], None]
) -> None:
    """If the engine fails or cannot wake this raises, and the lines that were open are left for the next run."""
    queue, in_turn = iter(sorted(lines, key=lambda line: line.order)), asyncio.Lock()

    def prepare(line: Line) -> Answer:
        if line.fault:
            raise RequestError(line.fault)
        url, body = request_of(parse(line.text))
        return _ANSWERS[url](prompter, body, model)

    async def work() -> None:
        for line in queue:
            try:
                async with in_turn:  # or a quick line would overtake its neighbours
                    answer = await asyncio.to_thread(prepare, line)
                await answer.run()
            except Exception as error:
                if prompter.engine.stopped or isinstance(error, UnavailableError):
                    raise JinferError(prompter.engine.stopped or str(error)) from None
                described = describe(error)
                results.add(line, {"error": described}, described)
            else:
                results.add(line, answer.whole())
            advance()

    await asyncio.gather(*(work() for _ in range(2 * prompter.engine.plan.parallel)))
