"""Parts a model's thinking from its answer as the reply comes."""

from typing import Literal

from jinfer.text.stream import hold_back

OPEN, CLOSE = "<think>", "</think>"


class ReasoningSplitter:
    """Gives (reasoning, answer) deltas, which join up to the same two texts wherever the reply is cut."""

    def __init__(self, prompt: str) -> None:
        self._opened_by_prompt = prompt.rstrip().endswith(OPEN)
        self._state: Literal["start", "thinking", "answer"] = "start"
        self._after_tag = False
        self._spaces: list[str] = []  # held until it is known whether a tag follows
        self._held = ""  # what may be the start of a tag

    def push(self, text: str) -> tuple[str, str]:
        text, self._held = self._held + text, ""
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        if self._state == "answer":
            return "", text
        return self._start(text) if self._state == "start" else self._think(text)

    def finish(self) -> tuple[str, str]:
        rest, self._held = self._with_spaces(self._held), ""
        if self._state == "start":
            return (rest.lstrip(), "") if self._opened_by_prompt else ("", rest)
        return rest, ""

    def _start(self, text: str) -> tuple[str, str]:
        visible = text.lstrip()
        if visible.startswith(OPEN):
            return self._enter("thinking", visible.removeprefix(OPEN))
        if OPEN.startswith(visible):
            self._spaces.append(text.removesuffix(visible))
            self._held = visible
            return "", ""
        if self._opened_by_prompt:
            return self._enter("thinking", visible)
        self._state = "answer"
        return "", self._with_spaces(text)

    def _think(self, text: str) -> tuple[str, str]:
        text, closed, answer = text.partition(CLOSE)
        if not closed:
            text, self._held = hold_back(text, [CLOSE])
        visible = text.rstrip()
        reasoning = self._with_spaces(visible) if visible else ""
        self._spaces.append(text[len(visible) :])
        return reasoning, self._enter("answer", answer)[1] if closed else ""

    def _enter(self, state: Literal["thinking", "answer"], text: str) -> tuple[str, str]:
        self._state, self._after_tag, self._spaces = state, True, []
        return self.push(text)

    def _with_spaces(self, text: str) -> str:
        spaces, self._spaces = self._spaces, []
        return "".join(spaces) + text
