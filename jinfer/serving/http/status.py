"""The routes that describe the server: health, models, properties, slots and metrics."""

import dataclasses
import math
import time

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from jinfer.engine.stats import SlotStats
from jinfer.errors import JinferError
from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving.http.metrics import Metrics
from jinfer.serving.http.response import json_response
from jinfer.serving.protocols.choices import BUILD
from jinfer.serving.protocols.errors import StatusError
from jinfer.serving.protocols.fields import Json
from jinfer.serving.protocols.params import MEDIA_MARKER, report_sampling
from jinfer.serving.service import Service
from jinfer.text.chat import Chat


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    started = int(time.time())
    scrapes = Metrics()

    @router.get("/health")
    @router.head("/health")
    @router.get("/v1/health")
    async def health() -> Response:
        _ = service.input_processor  # raises unless it is ready
        return json_response({"status": "ok"})

    @router.get("/models")
    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model(service, started)], "models": [_summary(service)]})

    @router.get("/v1/models/{name:path}")
    async def model() -> Response:
        return json_response(_model(service, started))

    @router.get("/props")
    def props() -> Response:  # it renders the template, so it runs in a thread
        return json_response(_properties(service))

    @router.get("/slots")
    async def slots(request: Request) -> Response:
        if not service.options.slots:
            raise StatusError(501, "/slots is turned off by --no-slots")
        engine = service.input_processor.engine
        slot_stats = engine.statistics().slots
        if request.query_params.get("fail_on_no_slot", "0") not in ("0", "false", "") and all(slot_stats):
            raise StatusError(503, "no slot available")
        return json_response([_slot(service, index, stats) for index, stats in enumerate(slot_stats)])

    @router.get("/metrics")
    async def metrics() -> Response:
        if not service.options.metrics:
            raise StatusError(501, "/metrics needs the flag --metrics")
        text = scrapes.report(service.input_processor.engine.statistics())
        return Response(text, headers={"Process-Start-Time-Unix": str(started)}, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def _model(service: Service, started: int) -> Json:
    engine = service.input_processor.engine
    config = engine.model.config
    tensors = engine.model.header.tensors.values()
    return {
        "id": service.model_names[0],
        "aliases": service.model_names,
        "tags": service.options.tags,
        "object": "model",
        "created": started,
        "owned_by": "jinfer",
        "status": {"value": service.state(engine)},
        "architecture": {"input_modalities": service.input_processor.modalities, "output_modalities": ["text"]},
        "meta": {
            "n_ctx": engine.context,
            "n_ctx_train": config.context_length,
            "n_vocab": config.vocab_size,
            "n_embd": config.width,
            "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
            "size": engine.plan.weight_bytes,
        },
    }


def _summary(service: Service) -> Json:
    """Describes the model in Ollama's shape, from which llama-server's clients learn whether it takes images."""
    name = service.model_names[0]
    capabilities = ["completion", "multimodal"] if "image" in service.input_processor.modalities else ["completion"]
    return {"name": name, "model": name, "type": "model", "capabilities": capabilities}


def _properties(service: Service) -> Json:
    input_processor = service.input_processor
    return {
        "default_generation_settings": {
            "n_ctx": input_processor.engine.context,
            "params": report_sampling(input_processor.sampling),
        },
        "total_slots": input_processor.engine.plan.parallel,
        "model_alias": service.model_names[0],
        "model_path": str(input_processor.engine.model.header.path),
        "chat_template": input_processor.template.source,
        "chat_template_caps": _capabilities(input_processor),
        "modalities": {"vision": "image" in input_processor.modalities, "audio": False},
        "media_marker": MEDIA_MARKER,
        "endpoint_slots": service.options.slots,
        "endpoint_metrics": service.options.metrics,
        "build_info": BUILD,
        "is_sleeping": input_processor.engine.is_sleeping,
    }


def _capabilities(input_processor: InputProcessor) -> Json:
    """Probes the chat template. It supports a feature if a word that is put there reaches the prompt."""
    word = "xyzzy"
    user = {"role": "user", "content": "Hi"}

    def shows(*turns: Json, tool: str = "f") -> bool:
        tools = [{"type": "function", "function": {"name": tool, "description": "", "parameters": {"type": "object"}}}]
        try:
            return word in input_processor.render(Chat([user, *turns, user], tools))
        except JinferError:
            return False

    def calling(*names: str) -> Json:
        calls = [{"id": "0" * 9, "type": "function", "function": {"name": name, "arguments": "{}"}} for name in names]
        return {"role": "assistant", "tool_calls": calls}

    return {
        "supports_system_role": shows({"role": "system", "content": word}, {"role": "assistant", "content": "Hi"}),
        "supports_tools": shows({"role": "assistant", "content": "Hi"}, tool=word),
        "supports_tool_calls": shows(calling(word)),
        "supports_parallel_tool_calls": shows(calling("f", word)),
        "supports_preserve_reasoning": shows({"role": "assistant", "content": "Hi", "reasoning_content": word}),
    }


def _slot(service: Service, index: int, stats: SlotStats | None) -> Json:
    engine = service.input_processor.engine
    sampling = stats.sampling if stats else service.input_processor.sampling
    predicted = stats.predicted_tokens if stats else 0
    remaining = sampling.max_tokens - predicted if stats and sampling.max_tokens >= 0 else -1
    return {
        "id": index,
        "n_ctx": engine.context,
        "id_task": stats.id if stats else -1,
        "is_processing": stats is not None,
        "speculative": engine.plan.speculates,
        # No other user's text is shown.
        "params": report_sampling(dataclasses.replace(sampling, stop=(), logit_bias=(), cache_salt=None)),
        "next_token": [{"has_next_token": stats is not None, "n_remain": remaining, "n_decoded": predicted}],
    }
