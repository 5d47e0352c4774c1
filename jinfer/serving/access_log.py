"""Writes one line to the log for each HTTP or gRPC request."""

import logging
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    from jinfer.frontend.output_processor import OutputProcessor

log = logging.getLogger(__name__)

_MAX_VALUE_LENGTH = 100

current: ContextVar["AccessLogEntry"] = ContextVar("access_log_entry")  # of the request that this task serves


class AccessLogEntry:
    """Collects a request's fields until `close` logs them. It holds no error message, which may quote the request."""

    def __init__(self, protocol: str, route: str, *, method: str | None = None, client: str | None = None) -> None:
        self._head = {"protocol": protocol, "method": method, "route": route}
        self._started_at = time.perf_counter()
        self.client = client
        self.status: int | str | None = None
        self.error: str | None = None
        self.outputs: Sequence[OutputProcessor] = ()
        self.is_poll = False  # a poll is logged at debug level, or a monitor would fill the log
        current.set(self)

    def close(self) -> None:
        fields: dict[str, object] = {**self._head, "client": self.client, "status": self.status, "error": self.error}
        fields |= _generation_fields(self.outputs)
        fields["total_ms"] = round(1000 * (time.perf_counter() - self._started_at))
        self.outputs = ()  # an idle connection may keep this entry for long
        line = " ".join(f"{name}={_escape(value)}" for name, value in fields.items() if value is not None)
        log.log(logging.DEBUG if self.is_poll else logging.INFO, "request %s", line)


def _generation_fields(outputs: Sequence["OutputProcessor"]) -> dict[str, object]:
    """Summarizes a request's replies. Their counts are summed, and the times are the longest."""
    fields: dict[str, object] = {}
    if not outputs:
        return fields
    finish_reasons = {output.reply.finish_reason for output in outputs if output.reply}
    if finish_reasons:
        fields["finish"] = ",".join(sorted(finish_reasons))
    if len(outputs) > 1:
        fields["replies"] = len(outputs)
    fields["prompt_tokens"] = sum(len(output.request.prompt) for output in outputs)
    timings = [output.timings for output in outputs if output.reply or output.timings.predicted_n]
    if timings:
        fields["cache_n"] = sum(each.cache_n for each in timings)
        fields["prompt_ms"] = round(max(each.prompt_ms for each in timings))
        fields["predicted_n"] = sum(each.predicted_n for each in timings)
        fields["predicted_ms"] = round(max(each.predicted_ms for each in timings))
        fields["predicted_per_second"] = f"{sum(each.predicted_per_second for each in timings):.1f}"
    if any(each.draft_n for each in timings):
        fields["draft_n"] = sum(each.draft_n for each in timings)
        fields["draft_n_accepted"] = sum(each.draft_n_accepted for each in timings)
    return fields


def _escape(value: object) -> str:
    """Escapes a value as in a URL, so that a client's route can forge neither a line nor a field."""
    return quote(str(value)[:_MAX_VALUE_LENGTH], safe="/:,", errors="backslashreplace")
