"""Runs a batch's lines, with enough in flight to keep every slot busy, in the order that reuses most prefixes."""

import asyncio
from collections.abc import Callable, Iterable

from jinfer.errors import JinferError, RequestError, UnavailableError
from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving.batch.lines import CHAT, COMPLETIONS, RESPONSES, BatchLine, request_of
from jinfer.serving.batch.results import ResultsFile
from jinfer.serving.protocols.base import ProtocolHandler
from jinfer.serving.protocols.errors import error_object
from jinfer.serving.protocols.fields import parse
from jinfer.serving.protocols.openai_chat import ChatCompletionHandler
from jinfer.serving.protocols.openai_completions import CompletionHandler
from jinfer.serving.protocols.openai_responses import ResponsesHandler

_HANDLERS = {CHAT: ChatCompletionHandler, COMPLETIONS: CompletionHandler, RESPONSES: ResponsesHandler}


async def run_batch(
    input_processor: InputProcessor,
    model: str,
    lines: Iterable[BatchLine],
    results: ResultsFile,
    advance: Callable[[], None],
) -> None:
    """Adds a result for each line. If the engine fails or cannot wake it raises, and open lines are left unanswered."""
    queue = iter(sorted(lines, key=lambda line: line.sort_key))
    in_turn = asyncio.Lock()

    def prepare(line: BatchLine) -> ProtocolHandler:
        if line.error:
            raise RequestError(line.error)
        url, body = request_of(parse(line.text))
        with input_processor.request_scope(body.get("cache_salt")):
            return _HANDLERS[url](input_processor, body, model)

    async def work() -> None:
        for line in queue:
            try:
                async with in_turn:  # or a quick line would overtake its neighbours
                    handler = await asyncio.to_thread(prepare, line)
                await handler.run()
            except Exception as error:
                if input_processor.engine.stopped or isinstance(error, UnavailableError):
                    raise JinferError(input_processor.engine.stopped or str(error)) from None
                described = error_object(error)
                results.add(line, {"error": described}, described)
            else:
                results.add(line, handler.full_response())
            advance()

    await asyncio.gather(*(work() for _ in range(2 * input_processor.engine.plan.parallel)))
