"""The options of speculative decoding. None of them can change a reply."""

from dataclasses import dataclass, replace
from typing import Any, Self

from jinfer.options.declare import (
    MAX_CONTEXT,
    NAMES,
    SWITCH,
    TEXT,
    Kind,
    OptionGroup,
    UnsupportedError,
    integer,
    number,
    option,
)

MAX_DRAFT = 63  # tokens
NGRAM_TYPES = "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"
TYPES = "draft-mtp", "draft-simple", "draft-dflash", "draft-dflash2", *NGRAM_TYPES
_UNPLANNED_TYPES = "draft-eagle3", "draft-dspark", "draft-lilicorr"


def _check_types(value: Any) -> tuple[str, ...]:
    if value in ((), []):
        return ()
    names = dict.fromkeys(NAMES.check(value))
    names.pop("none", None)
    for name in names:
        if name in _UNPLANNED_TYPES:
            raise UnsupportedError(f"jinfer has no {name} drafter, whose model it does not implement")
        if name not in TYPES:
            raise ValueError
    return tuple(names)


def _per_type(size: str) -> list[str]:
    return [f"--spec-{name}-{size}" for name in ("ngram-simple", "ngram-map-k", "ngram-map-k4v")]


DRAFTERS = Kind(f"none, or a comma-separated list from {', '.join(TYPES)}", _check_types, repeats=True)
LENGTH = Kind(
    f"a count of tokens, where over {MAX_DRAFT} is {MAX_DRAFT}",
    lambda value: min(integer(0, 2**31).check(value), MAX_DRAFT),
    int,
)


@dataclass(frozen=True)
class DraftOptions(OptionGroup):
    """Speculative decoding"""

    spec_type: tuple[str, ...] | None = option(
        None, DRAFTERS, "the drafters; unset is n-grams, and -md or else the file's MTP block", env="SPEC_TYPE"
    )
    spec_default: bool = option(False, SWITCH, "draft from n-grams too, beside what --spec-type names")
    spec_draft_model: str | None = option(
        None, TEXT, "the draft model, in any form that -m takes", "-md", "--model-draft", env="SPEC_DRAFT_MODEL"
    )
    spec_draft_hf: str | None = option(
        None, TEXT, "the draft model's REPO[:QUANT], if there is no -md", "-hfd", "-hfrd", "--hf-repo-draft",
        env="SPEC_DRAFT_HF_REPO",
    )  # fmt: skip
    spec_draft_n_max: int | None = option(
        None, LENGTH, "tokens that a model drafts in each step; unset, it adapts", env="SPEC_DRAFT_N_MAX"
    )
    spec_draft_n_min: int = option(
        0, LENGTH, "drop a model's drafts that are shorter than this", env="SPEC_DRAFT_N_MIN"
    )
    spec_draft_p_min: float = option(
        0.0, number(0, 1), "end a model's draft where its likeliest token has less than this probability",
        "--draft-p-min", env="SPEC_DRAFT_P_MIN",
    )  # fmt: skip
    spec_ngram_size_n: int | None = option(
        None, integer(1, MAX_CONTEXT), "the shortest match that n-grams draft from; unset, it adapts",
        *_per_type("size-n"), "--spec-ngram-mod-n-match",
    )  # fmt: skip
    spec_ngram_size_m: int | None = option(
        None, LENGTH, "the longest n-gram draft", *_per_type("size-m"), "--spec-ngram-mod-n-max"
    )
    spec_ngram_n_min: int = option(0, LENGTH, "drop n-gram drafts shorter than this", "--spec-ngram-mod-n-min")
    spec_ngram_min_hits: int = option(
        1, integer(1, MAX_CONTEXT), "times that a match must have occurred before", *_per_type("min-hits")
    )

    def take(self, keywords: dict[str, Any]) -> Self:
        taken = super().take(keywords)
        return replace(taken, spec_draft_model=taken.spec_draft_model or taken.spec_draft_hf)

    @property
    def uses_ngrams(self) -> bool:
        """Whether the n-gram drafter is on."""
        return self.spec_type is None or self.spec_default or any(name in NGRAM_TYPES for name in self.spec_type)
