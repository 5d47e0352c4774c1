"""Arranges a conversation's messages in an order that a chat template can render."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

NO_RESULT = "[This call has no result.]"


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Puts tool results straight after their calls, in the calls' order. Templates match them by place, not by id."""
    ordered: list[Message] = []
    calls: list[Message] = []
    for from_assistant, run in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        group = list(run)
        if from_assistant:
            calls = [call for message in group for call in message.get("tool_calls") or ()]
        elif calls:
            results = [message for message in group if message["role"] == "tool"]
            others = [message for message in group if message["role"] != "tool"]
            group = [*_matched(calls, results), *others]
        ordered += group
    return ordered


def _matched(calls: Sequence[Message], results: Sequence[Message]) -> Iterator[Message]:
    """Yields the results by their calls' ids. Those without a known id take the free places, in their own order."""
    indices = collections.defaultdict[str, collections.deque[int]](collections.deque)
    for index, call in enumerate(calls):
        if isinstance(call.get("id"), str):
            indices[call["id"]].append(index)
    placed: dict[int, Message] = {}
    unplaced = collections.deque[Message]()
    for result in results:
        call_id = result.get("tool_call_id")
        if isinstance(call_id, str) and indices[call_id]:
            placed[indices[call_id].popleft()] = result
        else:
            unplaced.append(result)
    for index in range(max(placed, default=-1) + 1):
        if index in placed:
            yield placed[index]
        elif unplaced:
            yield unplaced.popleft()
        else:
            yield {"role": "tool", "tool_call_id": calls[index].get("id") or "", "content": NO_RESULT}
    yield from unplaced


def with_one_system_prompt(messages: Sequence[Message]) -> list[Message]:
    """Merges the system messages at the start. Templates refuse a second one, or leave it out without a word."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = [message for message in messages[len(leading) :] if message["role"] != "system" or message["content"]]
    return [_joined(leading), *rest] if leading else rest


def without_late_system(messages: Sequence[Message]) -> list[Message]:
    """Turns later system messages into user text."""
    later = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages[1:]]
    return [*messages[:1], *later]


def joined_to_results(messages: Sequence[Message], belongs: Callable[[Message], bool]) -> list[Message]:
    """Adds to each tool result the messages straight after it for which `belongs` is true."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and groups[-1][0]["role"] == "tool" and belongs(message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_joined(group) if len(group) > 1 else group[0] for group in groups]


def simplifications(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yields ever plainer forms of a conversation, with all of its text, for a template that refuses it as it is."""
    latest = list(messages)
    for simplify in (_user_first, _alternating, _without_system):
        simpler = simplify(latest)
        if simpler != latest:
            yield simpler
        latest = simpler


def _user_first(messages: Sequence[Message]) -> list[Message]:
    """Adds an empty user message where the conversation starts without one, as a compacted history may."""
    start = 1 if messages[0]["role"] == "system" else 0
    if start < len(messages) and messages[start]["role"] == "user":
        return list(messages)
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Merges messages until the user and the assistant take turns. A result without a call becomes user text."""
    groups = [[messages[0]]]
    for message in messages[1:]:
        previous = groups[-1]
        role = message["role"]
        follows_call = previous[0]["role"] == "tool" or "tool_calls" in previous[-1]
        if role == "system" or (role == "tool" and not follows_call):
            role = "user"
        if (previous[0]["role"], role) in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            previous.append(message)
        elif role != "assistant" or message["content"] or "tool_calls" in message:
            groups.append([{**message, "role": role}])
    return [_joined(group) for group in groups]


def _without_system(messages: Sequence[Message]) -> list[Message]:
    if messages[0]["role"] != "system":
        return list(messages)
    return _alternating([{**messages[0], "role": "user"}, *messages[1:]])


def _joined(messages: Sequence[Message]) -> Message:
    """Makes one message, in the first one's role, of the text, thinking and calls of all."""
    joined = {**messages[0], "content": _paragraphs(messages, "content")}
    thinking = _paragraphs(messages, "reasoning_content")
    if thinking:
        joined["reasoning_content"] = thinking
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        joined["tool_calls"] = calls
    return joined


def _paragraphs(messages: Sequence[Message], key: str) -> str:
    return "\n\n".join(message[key] for message in messages if message.get(key))
