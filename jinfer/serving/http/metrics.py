"""Reports the engine's statistics to Prometheus, under llama-server's names so that dashboards go on working."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from jinfer.engine.stats import Statistics


class Metrics:
    """Answers scrapes. As in llama-server, the two gauges of speed cover the work since the last one."""

    def __init__(self) -> None:
        self._last: Statistics | None = None

    def report(self, statistics: Statistics) -> bytes:
        snapshot = _Snapshot(statistics, self._last)
        self._last = statistics
        return generate_latest(snapshot)


class _Snapshot(Collector):
    def __init__(self, statistics: Statistics, last: Statistics | None) -> None:
        self._statistics = statistics
        self._last = last

    def collect(self) -> Iterator[Metric]:
        stats = self._statistics
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of prompts that were computed", stats.prompt_tokens),
            ("prompt_tokens_cached", "Tokens of prompts that came from the cache", stats.cached_tokens),
            ("prompt_seconds", "Time spent on prompts", stats.prompt_seconds),
            ("tokens_predicted", "Tokens generated", stats.predicted_tokens),
            ("tokens_predicted_seconds", "Time spent on generating", stats.predicted_seconds),
            ("n_decode", "Steps of the engine", stats.steps),
            ("spec_decode_num_drafts", "Drafts that were verified", stats.drafts),
            ("spec_decode_num_draft_tokens", "Tokens of those drafts", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"llamacpp:{name}", meaning, value)
        by_position = CounterMetricFamily(
            "llamacpp:spec_decode_num_accepted_tokens_per_pos", "Those at each place in a draft", labels=["position"]
        )
        for position, count in enumerate(stats.accepted_by_position):
            by_position.add_metric([str(position)], count)
        yield by_position
        prompt_speed = _ratio(self._growth("prompt_tokens"), self._growth("prompt_seconds"))
        predicted_speed = _ratio(self._growth("predicted_tokens"), self._growth("predicted_seconds"))
        for name, meaning, value in (
            ("n_tokens_max", "The longest sequence so far", stats.longest_sequence),
            ("prompt_tokens_seconds", "Tokens a second in prompts, since the last scrape", prompt_speed),
            ("predicted_tokens_seconds", "Tokens a second generated, since the last scrape", predicted_speed),
            ("requests_processing", "Requests that have a slot", stats.running),
            ("requests_deferred", "Requests that wait for a slot", stats.queued),
            ("n_busy_slots_per_decode", "Mean sequences in a step", _ratio(stats.busy_slots, stats.steps)),
        ):
            yield GaugeMetricFamily(f"llamacpp:{name}", meaning, value)

    def _growth(self, counter: str) -> float:
        return float(getattr(self._statistics, counter) - getattr(self._last, counter, 0))


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
