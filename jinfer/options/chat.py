"""The options of chat templates and reasoning."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinfer.options.declare import (
    ON_OFF_AUTO,
    SWITCH,
    TEXT,
    Kind,
    OptionGroup,
    UnsupportedError,
    choice,
    integer,
    option,
    require,
    string,
)

MAX_BUDGET_MESSAGE = 4096


def _check_variables(value: Any) -> dict[str, Any]:
    require(isinstance(value, Mapping), value)
    require(all(isinstance(name, str) and name != "messages" for name in value), value)
    require(isinstance(value.get("enable_thinking", True), bool | None), value)
    return dict(value)


def _parse_variables(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError from None


def _check_template(value: Any) -> str:
    require(isinstance(value, str), value)
    if value != "chatml" and "{{" not in value and "{%" not in value:
        raise UnsupportedError("chatml is the only built-in template; give any other as Jinja text or in a file")
    return str(value)


TEMPLATE = Kind("a Jinja template, or chatml", _check_template)
VARIABLES = Kind(
    "a JSON object of template variables, without messages and with enable_thinking as true or false",
    _check_variables,
    _parse_variables,
)


@dataclass(frozen=True)
class ChatOptions(OptionGroup):
    """Chat"""

    chat_template: str | None = option(
        None, TEMPLATE, "a Jinja template, or `chatml`, in place of the model's", env="CHAT_TEMPLATE"
    )
    chat_template_file: str | None = option(None, TEXT, "a file with a Jinja template", env="CHAT_TEMPLATE_FILE")
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, VARIABLES, "the template's variables, as a JSON object", env="CHAT_TEMPLATE_KWARGS"
    )
    reasoning: bool | None = option(None, ON_OFF_AUTO, "off sets enable_thinking to false", "-rea", env="REASONING")
    reasoning_effort: str | None = option(
        None, string(64), "the template gets its nearest level; default leaves it unset, and none turns reasoning off",
        env="REASONING_EFFORT",
    )  # fmt: skip
    reasoning_format: str = option(
        "auto", choice("auto", "deepseek", "deepseek-legacy", "none"),
        "where reasoning goes: deepseek (or auto) in a field of its own, none in the text, deepseek-legacy in both",
        env="THINK",
    )  # fmt: skip
    reasoning_budget: int = option(
        -1, integer(-1, 2**31), "most tokens of reasoning; 0 ends it at once, and -1 is no limit", env="THINK_BUDGET"
    )
    reasoning_budget_message: str | None = option(
        None,
        string(MAX_BUDGET_MESSAGE),
        "text that ends the reasoning when its budget runs out",
        env="THINK_BUDGET_MESSAGE",
    )
    reasoning_preserve: bool = option(
        True, SWITCH, "let the template drop earlier turns' reasoning", env="REASONING_PRESERVE"
    )
