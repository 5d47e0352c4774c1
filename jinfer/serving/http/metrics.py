"""The engine's statistics for Prometheus, under llama-server's names so that dashboards go on working."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from jinfer.engine.stats import Statistics


def report_metrics(statistics: Statistics) -> bytes:
    return generate_latest(_Snapshot(statistics))


class _Snapshot(Collector):
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics

    def collect(self) -> Iterator[Metric]:
        s = self._statistics
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of prompts that were computed", s.prompt_tokens),
            ("prompt_tokens_cached", "Tokens of prompts that came from the cache", s.cached_tokens),
            ("prompt_seconds", "Time spent on prompts", s.prompt_seconds),
            ("tokens_predicted", "Tokens generated", s.predicted_tokens),
            ("tokens_predicted_seconds", "Time spent on generating", s.predicted_seconds),
            ("n_decode", "Steps of the engine", s.steps),
            ("spec_decode_num_drafts", "Drafts that were verified", s.drafts),
            ("spec_decode_num_draft_tokens", "Tokens of those drafts", s.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted", s.accepted_tokens),
        ):
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, value)
        by_position = CounterMetricFamily(
            "llamacpp:spec_decode_num_accepted_tokens_per_pos", "Those at each place in a draft", labels=["position"]
        )
        for position, count in enumerate(s.accepted_by_position):
            by_position.add_metric([str(position)], count)
        yield by_position
        for name, meaning, value in (
            ("n_tokens_max", "The longest sequence so far", s.longest_sequence),
            ("prompt_tokens_seconds", "Mean tokens a second in prompts", _ratio(s.prompt_tokens, s.prompt_seconds)),
            (
                "predicted_tokens_seconds",
                "Mean tokens a second generated",
                _ratio(s.predicted_tokens, s.predicted_seconds),
            ),
            ("requests_processing", "Requests that have a slot", s.running),
            ("requests_deferred", "Requests that wait for a slot", s.queued),
            ("n_busy_slots_per_decode", "Mean sequences in a step", _ratio(s.busy_slots, s.steps)),
        ):
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
