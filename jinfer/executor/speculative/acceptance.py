"""A running estimate of how often draft tokens are accepted."""

from dataclasses import dataclass


@dataclass
class AcceptanceRate:
    """An exponential moving average over about `window` trials. The `prior` counts as `weight` more of them."""

    prior: float
    weight: float
    window: float
    hits: float = 0.0
    trials: float = 0.0

    @property
    def probability(self) -> float:
        return (self.hits + self.weight * self.prior) / (self.trials + self.weight)

    def observe(self, hits: int, misses: int) -> None:
        self.decay((1 - 1 / self.window) ** (hits + misses))
        self.hits += hits
        self.trials += hits + misses

    def decay(self, factor: float) -> None:
        self.hits *= factor
        self.trials *= factor
