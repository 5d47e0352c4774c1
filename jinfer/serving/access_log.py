"""The log's one line for each request, on either protocol."""

import logging
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    from jinfer.frontend.output_processor import OutputProcessor

log = logging.getLogger(__name__)

_LONGEST_VALUE = 100

current: ContextVar["AccessLogEntry"] = ContextVar("record")  # of the request that this task serves


class AccessLogEntry:
    """It never holds an error's message, since that may quote the request."""

    def __init__(self, protocol: str, route: str, *, method: str | None = None, client: str | None = None) -> None:
        self._head = {"protocol": protocol, "method": method, "route": route}
        self._began, self.client = time.perf_counter(), client
        self.status: int | str | None = None
        self.error: str | None = None
        self.outputs: Sequence[OutputProcessor] = ()
        self.is_poll = False  # then it is only a detail, or a monitor would fill the log
        current.set(self)

    def close(self) -> None:
        fields: dict[str, object] = {**self._head, "client": self.client, "status": self.status, "error": self.error}
        fields |= _work(self.outputs) | {"total_ms": round(1000 * (time.perf_counter() - self._began))}
        self.outputs = ()  # an idle connection may keep this record for long
        line = " ".join(f"{name}={_word(value)}" for name, value in fields.items() if value is not None)
        log.log(logging.DEBUG if self.is_poll else logging.INFO, "request %s", line)


def _work(outputs: Sequence["OutputProcessor"]) -> dict[str, object]:
    """Of several replies, the counts are summed and the times are the longest."""
    if not outputs:
        return {}
    fields: dict[str, object] = {
        "finish": ",".join(sorted({output.reply.finish_reason for output in outputs if output.reply})) or None,
        "replies": len(outputs) if len(outputs) > 1 else None,
        "prompt_tokens": sum(len(output.request.prompt) for output in outputs),
    }
    if timings := [output.timings for output in outputs if output.reply or output.timings.predicted_n]:
        drafted = sum(each.draft_n for each in timings)
        fields |= {
            "cache_n": sum(each.cache_n for each in timings),
            "prompt_ms": round(max(each.prompt_ms for each in timings)),
            "predicted_n": sum(each.predicted_n for each in timings),
            "predicted_ms": round(max(each.predicted_ms for each in timings)),
            "predicted_per_second": f"{sum(each.predicted_per_second for each in timings):.1f}",
            "draft_n": drafted or None,
            "draft_n_accepted": sum(each.draft_n_accepted for each in timings) if drafted else None,
        }
    return fields


def _word(value: object) -> str:
    """Escaped as in a URL, so that a client's route can forge neither a line nor a field."""
    return quote(str(value)[:_LONGEST_VALUE], safe="/:,", errors="backslashreplace")
