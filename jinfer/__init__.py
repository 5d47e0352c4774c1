"""jinfer runs GGUF language models on JAX. The names in `__all__` are public, and all else is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from jinfer.errors import JinferError, ModelError, RequestError

if TYPE_CHECKING:
    from jinfer.frontend.output_processor import Delta, Reply
    from jinfer.llm import LLM
    from jinfer.loading import load
    from jinfer.serving.grpc.client import Client

__all__ = ["LLM", "Client", "Delta", "JinferError", "ModelError", "Reply", "RequestError", "load"]

# Imported at first use, so that neither `jinfer --help` nor the client waits for JAX.
_MODULES = {
    "LLM": "llm",
    "load": "loading",
    "Delta": "frontend.output_processor",
    "Reply": "frontend.output_processor",
    "Client": "serving.grpc.client",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jinfer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jinfer.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
