"""How often a guess has been right of late."""

from dataclasses import dataclass


@dataclass
class AcceptanceRate:
    """The `prior` counts as `weight` trials, and the record holds about the last `memory` of them."""

    prior: float
    weight: float
    memory: float
    hits: float = 0.0
    trials: float = 0.0

    @property
    def chance(self) -> float:
        return (self.hits + self.weight * self.prior) / (self.trials + self.weight)

    def observe(self, hits: int, misses: int) -> None:
        self.fade((1 - 1 / self.memory) ** (hits + misses))
        self.hits += hits
        self.trials += hits + misses

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.trials *= factor
