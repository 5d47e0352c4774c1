"""A chat request, as every protocol and the library hand it to the input processor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jinfer.errors import RequestError


@dataclass(frozen=True)
class Constraint:
    """The JSON schema or grammar that an answer must follow. The schema {} is any JSON."""

    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # GBNF
    strict: bool = True  # a schema that cannot be enforced is an error, and is not loosened

    @classmethod
    def of(cls, json_schema: Any = None, grammar: Any = None) -> Self | None:
        """Reads a request's two fields. Clients leave the unused one out, null or, for a grammar, empty."""
        if json_schema is not None and not isinstance(json_schema, Mapping):
            raise RequestError(f"json_schema must be a JSON object, not {type(json_schema).__name__}")
        if grammar is not None and not isinstance(grammar, str):
            raise RequestError(f"grammar must be GBNF text, not {type(grammar).__name__}")
        if json_schema is not None and grammar:
            raise RequestError("give json_schema or grammar, not both")
        if json_schema is None and not grammar:
            return None
        return cls(json_schema, grammar or None)


@dataclass(frozen=True)
class Chat:
    """A conversation, and the options for its next turn.

    Messages, tools and the tool choice have OpenAI's shapes. Values are checked when used, and None is the default.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    constraint: Constraint | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None  # merged over the option's
    reasoning: bool | str | None = None
    reasoning_effort: str | None = None
    reasoning_format: str | None = None
    reasoning_budget: int | None = None
    reasoning_budget_message: str | None = None
    continue_final_message: bool | None = None  # by default, a final assistant message without calls is continued
    add_generation_prompt: bool | None = None
