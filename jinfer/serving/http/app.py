"""The routes."""

import functools
from collections.abc import Callable
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving.http import actions, status
from jinfer.serving.http.exchange import Action, Exchange, Handler
from jinfer.serving.http.gate import Gate
from jinfer.serving.http.origins import Cors
from jinfer.serving.protocols import anthropic, chat, completions, native, response_input, responses
from jinfer.serving.protocols.errors import StatusError
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.service import Service
from jinfer.text.chat import Chat

_ANSWERS = {
    "/v1/chat/completions": chat.ChatCompletion,
    "/chat/completions": chat.ChatCompletion,
    "/v1/completions": completions.TextCompletion,
    "/v1/responses": responses.Response,
    "/responses": responses.Response,
    "/v1/messages": anthropic.Message,
    "/completion": native.NativeCompletion,
    "/completions": native.NativeCompletion,
}
_COUNTS = {
    "/v1/chat/completions/input_tokens": chat.conversation,
    "/chat/completions/input_tokens": chat.conversation,
    "/v1/responses/input_tokens": response_input.conversation,
    "/v1/messages/count_tokens": anthropic.conversation,
}


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.include_router(status.routes(service))

    def post(path: str, handle: Handler, kind: type[Exchange] = Exchange) -> None:
        async def endpoint() -> Response:
            return kind(service, handle)

        app.post(path)(endpoint)

    for path, answer in _ANSWERS.items():
        post(path, functools.partial(answer, model=service.names[0]))
    for path, conversation in _COUNTS.items():
        post(path, functools.partial(_count, conversation))
    post("/tokenize", native.tokenize)
    post("/detokenize", native.detokenize)
    post("/apply-template", lambda input_processor, body: {"prompt": input_processor.render(chat.conversation(body))})
    post("/models/unload", functools.partial(actions.unload, service), Action)
    post("/models/load", functools.partial(actions.load, service), Action)

    @app.post("/slots/{name}")
    async def slot_action(name: str, action: str = "") -> Response:
        return Action(service, functools.partial(actions.on_slot, service, name, action))

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise StatusError(501, "jinfer does not compute embeddings")

    app.add_middleware(Gate, service=service)
    # Outside the gate, since a browser's preflight carries no key and its page should be able to read errors.
    app.add_middleware(Cors, service=service)
    return app


def _count(conversation: Callable[[Fields], Chat], input_processor: InputProcessor, body: Fields) -> Json:
    return {"object": "response.input_tokens", "input_tokens": input_processor.count(conversation(body))}


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    raise StatusError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']!r:.200}")
