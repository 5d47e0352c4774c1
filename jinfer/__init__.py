"""jinfer runs GGUF language models on JAX. The names in `__all__` are public, and all else is internal."""

import importlib
from typing import TYPE_CHECKING, Any

from jinfer.errors import JinferError, ModelError, RequestError

if TYPE_CHECKING:
    from jinfer.engine.llm import LLM
    from jinfer.engine.loading import load
    from jinfer.engine.reply import Delta, Reply

__all__ = ["LLM", "Delta", "JinferError", "ModelError", "Reply", "RequestError", "load"]

# Imported at first use, so that `jinfer --help` does not wait for JAX.
_MODULES = {"LLM": "llm", "load": "loading", "Delta": "reply", "Reply": "reply"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jinfer' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jinfer.engine.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
