"""Which tensor gets which type, after Unsloth's files. Their type counts are known at best, so the rest is a guess."""

import re

import numpy as np

from jinfer.hub.weights import Weight
from jinfer.weights.formats import BY_NAME

Shares = dict[str, int]

_Q8 = {"Q8_0": 1}
# The counts of Qwen3.8-27B's UD-Q4_K_XL, less ssm_alpha and ssm_beta.
_Q4 = {"Q5_K": 191, "IQ4_XS": 70, "Q4_K": 69, "Q6_K": 56, "Q8_0": 14, "IQ4_NL": 6, "Q3_K": 3, "IQ3_S": 1}
# The shares of these two are chosen to give the sizes of its UD-Q6_K_XL and UD-IQ3_XXS.
_Q6 = {"Q6_K": 1, "Q8_0": 1}
_IQ3 = {"IQ3_XXS": 15, "IQ3_S": 15, "IQ2_S": 5, "IQ4_XS": 5} | dict.fromkeys(
    ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"), 1
)
_ENDS_IQ3 = {"token_embd": {"Q2_K": 1}, "^output": {"Q4_K": 1}}


def _experts(gate_up: Shares, down: Shares) -> dict[str, Shares]:
    return {"gate_exps": gate_up, "up_exps": gate_up, "down_exps": down}


# A matrix takes its type from the shares of the first pattern found in its name.
DENSE: dict[str, dict[str, Shares]] = {
    "Q8_0": {"": _Q8},
    "Q4": {"alpha|beta": _Q8, "token_embd": {"Q4_K": 1}, "^output": {"Q6_K": 1}, "": _Q4},
    "Q6": {"alpha|beta|token_embd|^output": _Q8, "": _Q6},
    "IQ3": {"alpha|beta": _Q8, **_ENDS_IQ3, "": _IQ3},
}
MOE: dict[str, dict[str, Shares]] = {
    "Q8_0": {"": _Q8},
    "Q4": {"alpha|beta": {"F32": 1}, **_experts({"Q4_K": 1}, {"Q5_K": 1}), "^output": {"Q6_K": 1}, "": _Q8},
    "Q6": {"alpha|beta": {"F32": 1}, **_experts({"Q6_K": 1}, _Q8), "": _Q8},
    "IQ3": _experts({"IQ2_S": 1, "IQ3_XXS": 1}, {"IQ3_XXS": 3, "IQ3_S": 4, "IQ4_XS": 1}) | DENSE["IQ3"],
}
# Its rows of 160, 320 and 640 cannot have blocks of 256. The shares of the experts give the size of its UD-Q4_K_XL.
_EXACT = {"alpha|beta": {"F32": 1}, "indexer": {"BF16": 1}}
FLASH_NEXT: dict[str, dict[str, Shares]] = {
    "Q8_0": {**_EXACT, "": _Q8},
    "Q4": {
        **_EXACT,
        **_experts({"Q4_K": 31, "Q5_K": 1}, {"Q5_1": 7, "Q8_0": 1}),
        "per_layer_token_embd": {"IQ4_NL": 1},
        "": _Q8,
    },
}


def assign_types(weights: list[Weight], rules: dict[str, Shares]) -> dict[str, str]:
    """The type of each tensor, by name. The shares hold for any number of layers."""
    types = {weight.name: "F32" for weight in weights if weight.always_f32 or len(weight.shape) == 1}
    for pattern, shares in rules.items():
        group = [weight for weight in weights if weight.name not in types and re.search(pattern, weight.name)]
        # Large tensors tend to get few bits, and the noise mixes the types within each role.
        noise = np.random.RandomState(0).lognormal(0, 1, len(group))
        order = np.argsort(-noise * [np.prod(weight.shape) for weight in group])
        narrow_first = sorted(shares, key=lambda name: BY_NAME[name].block_bytes / BY_NAME[name].block_size)
        deck = [name for name in narrow_first for _ in range(shares[name])]
        types |= {group[i].name: deck[int((rank + 0.5) / len(group) * len(deck))] for rank, i in enumerate(order)}
    return types
