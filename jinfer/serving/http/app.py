"""Builds the FastAPI application, which maps each route to its handler."""

import functools
from collections.abc import Callable
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving.http import actions, status
from jinfer.serving.http.middleware import RequestMiddleware
from jinfer.serving.http.origins import CorsMiddleware
from jinfer.serving.http.response import ActionResponse, Handler, HandlerResponse
from jinfer.serving.protocols import (
    anthropic,
    llama_server,
    openai_chat,
    openai_completions,
    openai_responses,
    responses_input,
)
from jinfer.serving.protocols.errors import StatusError
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.service import Service
from jinfer.text.chat import Chat

_HANDLERS = {
    "/v1/chat/completions": openai_chat.ChatCompletionHandler,
    "/chat/completions": openai_chat.ChatCompletionHandler,
    "/v1/completions": openai_completions.CompletionHandler,
    "/v1/responses": openai_responses.ResponsesHandler,
    "/responses": openai_responses.ResponsesHandler,
    "/v1/messages": anthropic.MessagesHandler,
    "/completion": llama_server.LlamaCompletionHandler,
    "/completions": llama_server.LlamaCompletionHandler,
}
_TOKEN_COUNT_PARSERS = {
    "/v1/chat/completions/input_tokens": openai_chat.parse_chat,
    "/chat/completions/input_tokens": openai_chat.parse_chat,
    "/v1/responses/input_tokens": responses_input.parse_chat,
    "/v1/messages/count_tokens": anthropic.parse_chat,
}


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.include_router(status.routes(service))

    def post(path: str, handle: Handler, response_class: type[HandlerResponse] = HandlerResponse) -> None:
        async def endpoint() -> Response:
            return response_class(service, handle)

        app.post(path)(endpoint)

    for path, handler_class in _HANDLERS.items():
        post(path, functools.partial(handler_class, model=service.model_names[0]))
    for path, parse_chat in _TOKEN_COUNT_PARSERS.items():
        post(path, functools.partial(_count_tokens, parse_chat))
    post("/tokenize", llama_server.tokenize)
    post("/detokenize", llama_server.detokenize)
    post("/apply-template", _apply_template)
    post("/models/unload", functools.partial(actions.unload, service), ActionResponse)
    post("/models/load", functools.partial(actions.load, service), ActionResponse)

    @app.post("/slots/{name}")
    async def slot_action(name: str, action: str = "") -> Response:
        return ActionResponse(service, functools.partial(actions.slot_action, service, name, action))

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise StatusError(501, "jinfer does not compute embeddings")

    app.add_middleware(RequestMiddleware, service=service)
    # CORS is outermost, since a browser's preflight carries no key and its page should be able to read errors.
    app.add_middleware(CorsMiddleware, service=service)
    return app


def _apply_template(input_processor: InputProcessor, body: Fields) -> Json:
    return {"prompt": input_processor.render(openai_chat.parse_chat(body))}


def _count_tokens(parse_chat: Callable[[Fields], Chat], input_processor: InputProcessor, body: Fields) -> Json:
    return {"object": "response.input_tokens", "input_tokens": input_processor.count(parse_chat(body))}


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    raise StatusError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']!r:.200}")
