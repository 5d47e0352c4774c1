"""How conversations become prompts, and how a model thinks."""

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
)

MAX_BUDGET_MESSAGE = 4096


def _check_variables(value: Any) -> dict[str, Any]:
    require(isinstance(value, Mapping) and all(isinstance(name, str) and name != "messages" for name in value), value)
    return dict(require(isinstance(value.get("enable_thinking", True), bool | None), value))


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


def _string(limit: int) -> Kind:
    return Kind(
        f"text of up to {limit:,} characters",
        lambda value: require(isinstance(value, str) and len(value) <= limit, value),
    )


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
    chat_template_file: str | None = option(None, TEXT, "a file with such a template", env="CHAT_TEMPLATE_FILE")
    chat_template_kwargs: Mapping[str, Any] | None = option(
        None, VARIABLES, "the template's variables, as a JSON object", env="CHAT_TEMPLATE_KWARGS"
    )
    reasoning: bool | None = option(None, ON_OFF_AUTO, "off sets enable_thinking to false", "-rea", env="REASONING")
    reasoning_effort: str | None = option(
        None, _string(64), "the template gets its nearest level; default leaves it unset, and none turns thinking off",
        env="REASONING_EFFORT",
    )  # fmt: skip
    reasoning_format: str = option(
        "auto", choice("auto", "deepseek", "deepseek-legacy", "none"),
        "where thinking goes: deepseek (or auto) in a field of its own, none in the text, deepseek-legacy in both",
        env="THINK",
    )  # fmt: skip
    reasoning_budget: int = option(
        -1, integer(-1, 2**31), "most tokens of thinking; 0 closes it at once, and -1 is no limit", env="THINK_BUDGET"
    )
    reasoning_budget_message: str | None = option(
        None, _string(MAX_BUDGET_MESSAGE), "ends the thinking when its budget runs out", env="THINK_BUDGET_MESSAGE"
    )
    reasoning_preserve: bool = option(
        True, SWITCH, "the flag, or False, lets the template drop earlier turns' thinking", env="REASONING_PRESERVE"
    )
