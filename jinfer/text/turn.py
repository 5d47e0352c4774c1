"""Builds a conversation's next turn: its prompt, and the grammar of its reply."""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from llguidance import LLMatcher

from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.text.chat import Chat, Constraint
from jinfer.text.chat_format import ChatFormat
from jinfer.text.grammar.compiler import GrammarCompiler
from jinfer.text.grammar.state import ReplyGrammar, Rules
from jinfer.text.messages.normalize import IMAGE
from jinfer.text.parsing.reply_format import ReplyFormat, ReplyStart
from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.strings import map_strings, well_formed
from jinfer.text.templates.template import ChatTemplate
from jinfer.text.tokenizer.escaping import unescape
from jinfer.text.tools import ToolSet

MAX_PROMPT_CHARACTERS = 1 << 24

_OVERRIDES = {field.name for field in fields(Chat)} & {field.name for field in fields(ChatOptions)}


@dataclass(frozen=True)
class Turn:
    """A rendered prompt, with what its reply may or must hold."""

    prompt: str  # special tokens in the client's text are escaped
    reply_format: ReplyFormat
    options: ChatOptions
    tool_set: ToolSet
    constraint: Constraint | None
    answer_prefix: str  # the part of the answer that the prompt already holds


class _Prefill(NamedTuple):
    """The text of a final assistant message that the reply continues."""

    thinking: str = ""
    answer: str | None = None  # None if it has not begun


def make_turn(chat: Chat, defaults: ChatOptions, template: ChatTemplate, tool_parser: ToolParser) -> Turn:
    """Checks a request's conversation and tools, and renders them with the chat template."""
    chat_format = tool_parser.chat_format
    overrides = {name: getattr(chat, name) for name in _OVERRIDES}
    options = defaults.take(dict(overrides))
    if chat.reasoning_budget_message:
        options = replace(options, reasoning_budget_message=template.escape(chat.reasoning_budget_message, "assistant"))
    tool_set = ToolSet.of(map_strings(well_formed, chat.tools), chat.tool_choice, chat.parallel_tool_calls)
    messages = template.normalize(chat.messages)
    final = messages.pop() if _continues_final_message(chat, messages) else None
    escaped = [template.escape(message, message["role"]) for message in messages]
    messages, tools = tool_parser.template_inputs(escaped, template.escape(tool_set.offered))

    requested = ChatOptions().take(overrides)
    requested = replace(
        requested,
        chat_template_kwargs=template.escape(requested.chat_template_kwargs),
        reasoning_effort=template.escape(requested.reasoning_effort),
    )
    variables = _template_variables(defaults, requested)
    if final or chat.add_generation_prompt is not None:
        variables["add_generation_prompt"] = bool(final or chat.add_generation_prompt)
    if tools:
        variables["tools"] = tools
    prompt = template.render(messages, **variables)

    prefill = _read_prefill(template.escape(final, "assistant"), chat_format) if final else _Prefill()
    prompt, start = _append_prefill(prompt, prefill, chat_format)
    if len(prompt) > MAX_PROMPT_CHARACTERS:  # text can pass for an image in a body, but not here
        raise RequestError(f"the prompt has {len(prompt):,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}")
    may_think = chat_format.think_start in template.source and not prompt.rstrip().endswith(chat_format.think_end)
    if start == "free" and (chat.constraint or tool_set.required) and not may_think:
        start = "answer"
    reply_format = ReplyFormat(
        start, options.reasoning_format, tool_parser, tool_set.callable, constrained=chat.constraint is not None
    )
    return Turn(prompt, reply_format, options, tool_set, chat.constraint, unescape(prefill.answer or ""))


def make_grammar(turn: Turn, compiler: GrammarCompiler) -> ReplyGrammar | None:
    """Compiles a turn's constraint, tools and thinking budget. Returns None if the reply is unconstrained."""
    start = turn.reply_format.start
    tool_set = turn.tool_set
    budget = turn.options.reasoning_budget

    @functools.cache
    def calls(required: bool) -> LLMatcher:
        return compiler.calls(replace(tool_set, required=required))

    def answers(*, after_thinking: bool) -> list[LLMatcher]:
        if tool_set.required:
            return [calls(True)]
        if not turn.constraint:
            return []
        answer = compiler.answer(turn.constraint, after_thinking=after_thinking)
        if not answer.consume_tokens(compiler.vocabulary(turn.answer_prefix.encode())):
            raise RequestError("the final assistant message does not fit the start of the schema or grammar")
        if tool_set.callable and not turn.answer_prefix:
            return [answer, calls(True)]  # an empty list of calls is no answer
        return [answer]

    first = answers(after_thinking=False) if start in ("free", "answer") else []
    if first and start == "free":
        first.append(compiler.thinking())
    closing = []
    if budget >= 0 and start != "answer":
        message = turn.options.reasoning_budget_message or ""
        closing = compiler.tokenizer.encode(message + turn.reply_format.chat_format.thinking_closing.rstrip())
    rules = Rules(
        first=first,
        answers=answers(after_thinking=True) if start != "answer" else [],
        calls=calls(tool_set.required) if tool_set.callable else None,
        budget=budget,
        closing=closing,
    )
    if rules.first or rules.answers or rules.calls or rules.closing:
        return ReplyGrammar(compiler, turn.reply_format, rules)
    return None


def completion_grammar(constraint: Constraint, compiler: GrammarCompiler) -> ReplyGrammar:
    """Compiles the constraint of a raw completion, which holds from the first token."""
    rules = Rules(first=[compiler.answer(constraint, after_thinking=False)])
    return ReplyGrammar(compiler, ReplyFormat("answer"), rules)


def _continues_final_message(chat: Chat, messages: list[dict[str, Any]]) -> bool:
    for name in ("continue_final_message", "add_generation_prompt"):
        value = getattr(chat, name)
        if not isinstance(value, bool | None):
            raise RequestError(f"{name} must be true or false, not {value!r:.80}")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    possible = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if chat.continue_final_message and not possible:
        raise RequestError("continue_final_message needs a final assistant message, after another and without calls")
    if chat.continue_final_message is None:
        return possible and chat.add_generation_prompt is None
    return chat.continue_final_message


def _read_prefill(message: dict[str, Any], chat_format: ChatFormat) -> _Prefill:
    content = message["content"]
    if IMAGE in content:
        raise RequestError("a final assistant message with an image cannot be continued")
    if content.lstrip().startswith(chat_format.think_start):
        after_tag = content.lstrip().removeprefix(chat_format.think_start).lstrip()
        thinking, closed, answer = after_tag.partition(chat_format.think_end)
        return _Prefill(thinking.rstrip(), answer.lstrip()) if closed else _Prefill(thinking)
    thinking = str(message.get("reasoning_content", ""))
    return _Prefill(thinking.strip(), content) if content else _Prefill(thinking.lstrip())


def _append_prefill(prompt: str, prefill: _Prefill, chat_format: ChatFormat) -> tuple[str, ReplyStart]:
    """Returns the prompt with the prefill at its end, and the part of the reply in which that leaves the model."""
    start: ReplyStart = "opened" if prompt.rstrip().endswith(chat_format.think_start) else "free"
    if prefill.thinking and not prompt.rstrip().endswith(chat_format.think_end):
        if start == "free":
            prompt += chat_format.thinking_opening
        prompt += prefill.thinking
        start = "thinking"
    if prefill.answer is not None:
        if start != "free":
            prompt += chat_format.thinking_closing
        prompt += prefill.answer
        start = "answer"
    return prompt, start


def _template_variables(flags: ChatOptions, request: ChatOptions) -> dict[str, Any]:
    """Returns the variables that llama-server gives a template.

    The request wins over the flags. Within each, the named options win over chat_template_kwargs.
    """
    variables: dict[str, Any] = {"enable_thinking": True, "preserve_reasoning": flags.reasoning_preserve}
    for options in (flags, request):
        named = {"enable_thinking": options.reasoning, "reasoning_effort": options.reasoning_effort or None}
        given = dict(options.chat_template_kwargs or {})
        given |= {key: value for key, value in named.items() if value is not None}
        if given.get("enable_thinking") and variables.get("reasoning_effort") == "none":
            del variables["reasoning_effort"]
        variables |= {key: value for key, value in given.items() if value is not None or key not in named}
    if variables.get("reasoning_effort") == "none":
        variables["enable_thinking"] = False
    if variables.get("reasoning_effort") in ("none", "default", "auto"):
        del variables["reasoning_effort"]
    preserves = bool(variables["preserve_reasoning"])
    drops = dict.fromkeys(["clear_thinking", "truncate_history_thinking", "drop_thinking"], not preserves)
    return {"preserve_thinking": preserves} | drops | variables
