"""The routes."""

import functools
from collections.abc import Callable
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from jinfer.engine.prompts import Prompter
from jinfer.serving.dialects import anthropic, chat, completions, native, responses
from jinfer.serving.dialects.errors import StatusError
from jinfer.serving.dialects.fields import Fields, Json
from jinfer.serving.http import status
from jinfer.serving.http.exchange import Exchange, Handler
from jinfer.serving.http.gate import Gate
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
    "/v1/responses/input_tokens": responses.conversation,
    "/v1/messages/count_tokens": anthropic.conversation,
}
_UNSUPPORTED = {
    "/slots/{id}": "this version cannot save, restore or erase slots yet",
    "/models/load": "this version keeps its one model loaded",
    "/models/unload": "this version keeps its one model loaded",
    "/v1/embeddings": "jinfer does not compute embeddings",
}


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.include_router(status.routes(service))

    def post(path: str, handle: Handler) -> None:
        async def endpoint() -> Response:
            return Exchange(service, handle)

        app.post(path)(endpoint)

    for path, answer in _ANSWERS.items():
        post(path, functools.partial(answer, model=service.names[0]))
    for path, conversation in _COUNTS.items():
        post(path, functools.partial(_count, conversation))
    post("/tokenize", native.tokenize)
    post("/detokenize", native.detokenize)
    post("/apply-template", lambda prompter, body: {"prompt": prompter.render(chat.conversation(body))})
    for path, reason in _UNSUPPORTED.items():
        app.post(path)(_refusal(reason))

    app.add_middleware(Gate, service=service)
    # Outside the gate, since a browser's preflight carries no key and its page should be able to read errors.
    origins = service.options.cors_origins
    app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


def _count(conversation: Callable[[Fields], Chat], prompter: Prompter, body: Fields) -> Json:
    return {"object": "response.input_tokens", "input_tokens": prompter.count(conversation(body))}


def _refusal(reason: str) -> Callable[[], Response]:
    def endpoint() -> Response:
        raise StatusError(501, reason)

    return endpoint


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    raise StatusError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']!r:.200}")
