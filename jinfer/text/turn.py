"""A conversation's next turn: its prompt, and what its reply may or must hold."""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from llguidance import LLMatcher

from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.text.chat import Chat, Constraint
from jinfer.text.grammar.compiler import GrammarCompiler
from jinfer.text.grammar.state import ReplyGrammar, Rules
from jinfer.text.messages.normalize import IMAGE
from jinfer.text.parsing.parser import END_THINK, THINK, ReplyFormat
from jinfer.text.strings import map_strings, well_formed
from jinfer.text.templates.template import ChatTemplate
from jinfer.text.tokenizer.escaping import unescape
from jinfer.text.tool_parsers.value_rules import ToolParser
from jinfer.text.tools import ToolSet

MAX_PROMPT_CHARACTERS = 1 << 24

_OVERRIDES = {field.name for field in fields(Chat)} & {field.name for field in fields(ChatOptions)}


@dataclass(frozen=True)
class Turn:
    prompt: str  # special tokens in the client's text are escaped
    reply_format: ReplyFormat
    options: ChatOptions
    tool_set: ToolSet
    constraint: Constraint | None
    begun: str  # the part of the answer that the prompt already holds


def make_turn(chat: Chat, defaults: ChatOptions, template: ChatTemplate, tool_parser: ToolParser) -> Turn:
    given = {name: getattr(chat, name) for name in _OVERRIDES}
    options = defaults.take(dict(given))
    if chat.reasoning_budget_message:
        options = replace(options, reasoning_budget_message=template.escape(chat.reasoning_budget_message, "assistant"))
    tool_set = ToolSet.of(map_strings(well_formed, chat.tools), chat.tool_choice, chat.parallel_tool_calls)
    messages = template.normalize(chat.messages)
    final = messages.pop() if _continues(chat, messages) else None
    escaped = [template.escape(message, message["role"]) for message in messages]
    messages, tools = tool_parser.present(escaped, template.escape(tool_set.offered))
    requested = ChatOptions().take(given)
    requested = replace(
        requested,
        chat_template_kwargs=template.escape(requested.chat_template_kwargs),
        reasoning_effort=template.escape(requested.reasoning_effort),
    )
    variables = _variables(defaults, requested)
    if final or chat.add_generation_prompt is not None:
        variables["add_generation_prompt"] = bool(final or chat.add_generation_prompt)
    if tools:
        variables["tools"] = tools
    prompt = template.render(messages, **variables)

    start: Literal["free", "opened", "thinking", "answer"] = "opened" if prompt.rstrip().endswith(THINK) else "free"
    thoughts, begun = _parts(template.escape(final, "assistant")) if final else ("", None)
    if thoughts and not prompt.rstrip().endswith(END_THINK):
        prompt = prompt + ("" if start == "opened" else f"{THINK}\n") + thoughts
        start = "thinking"
    if begun is not None:
        prompt = prompt + ("" if start == "free" else f"\n{END_THINK}\n\n") + begun
        start = "answer"
    if len(prompt) > MAX_PROMPT_CHARACTERS:  # text can pass for an image in a body, but not here
        raise RequestError(f"the prompt has {len(prompt):,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}")
    may_think = THINK in template.source and not prompt.rstrip().endswith(END_THINK)
    if start == "free" and (chat.constraint or tool_set.required) and not may_think:
        start = "answer"
    reply_format = ReplyFormat(
        start, options.reasoning_format, tool_parser, tool_set.callable, chat.constraint is not None
    )
    return Turn(prompt, reply_format, options, tool_set, chat.constraint, unescape(begun or ""))


def make_grammar(turn: Turn, grammars: GrammarCompiler) -> ReplyGrammar | None:
    start = turn.reply_format.start
    tool_set = turn.tool_set
    budget = turn.options.reasoning_budget

    @functools.cache
    def calls(required: bool) -> LLMatcher:
        return grammars.calls(replace(tool_set, required=required))

    def answers(*, after_thinking: bool) -> list[LLMatcher]:
        if tool_set.required or not turn.constraint:
            return [calls(True)] if tool_set.required else []
        answer = grammars.answer(turn.constraint, after_thinking=after_thinking)
        if not answer.consume_tokens(grammars.vocabulary(turn.begun.encode())):
            raise RequestError("the final assistant message does not fit the start of the schema or grammar")
        if tool_set.callable and not turn.begun:
            return [answer, calls(True)]  # an empty list of calls is no answer
        return [answer]

    first = answers(after_thinking=False) if start in ("free", "answer") else []
    closing = f"{turn.options.reasoning_budget_message or ''}\n{END_THINK}"
    rules = Rules(
        first=[*first, grammars.opening()] if first and start == "free" else first,
        answers=answers(after_thinking=True) if start != "answer" else [],
        calls=calls(tool_set.required) if tool_set.callable else None,
        budget=budget,
        closing=grammars.tokenizer.encode(closing) if budget >= 0 and start != "answer" else (),
    )
    needed = rules.first or rules.answers or rules.calls or rules.closing
    return ReplyGrammar(grammars, turn.reply_format, rules) if needed else None


def completion_grammar(constraint: Constraint, grammars: GrammarCompiler) -> ReplyGrammar:
    return ReplyGrammar(grammars, ReplyFormat("answer"), Rules([grammars.answer(constraint, after_thinking=False)]))


def _continues(chat: Chat, messages: list[dict[str, Any]]) -> bool:
    for name in ("continue_final_message", "add_generation_prompt"):
        if not isinstance(value := getattr(chat, name), bool | None):
            raise RequestError(f"{name} must be true or false, not {value!r:.80}")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
    possible = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if chat.continue_final_message and not possible:
        raise RequestError("continue_final_message needs a final assistant message, after another and without calls")
    wanted = chat.add_generation_prompt is None if chat.continue_final_message is None else chat.continue_final_message
    return possible and wanted


def _parts(message: dict[str, Any]) -> tuple[str, str | None]:
    """An unfinished message's thinking, and its answer if that has begun."""
    if IMAGE in (content := message["content"]):
        raise RequestError("a final assistant message with an image cannot be continued")
    if content.lstrip().startswith(THINK):
        thoughts, closed, answer = content.lstrip().removeprefix(THINK).lstrip().partition(END_THINK)
        return (thoughts.rstrip(), answer.lstrip()) if closed else (thoughts, None)
    thoughts = str(message.get("reasoning_content", ""))
    return (thoughts.strip(), content) if content else (thoughts.lstrip(), None)


def _variables(flags: ChatOptions, request: ChatOptions) -> dict[str, Any]:
    """Gives a template the variables that llama-server does.

    The request wins over the flags. Within each, the named options win over chat_template_kwargs.
    """
    variables: dict[str, Any] = {"enable_thinking": True, "preserve_reasoning": flags.reasoning_preserve}
    for layer in (flags, request):
        named = {"enable_thinking": layer.reasoning, "reasoning_effort": layer.reasoning_effort or None}
        given = dict(layer.chat_template_kwargs or {}) | {key: v for key, v in named.items() if v is not None}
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
