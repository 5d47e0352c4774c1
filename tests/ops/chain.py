"""llama-server's samplers, one token at a time in double precision."""

import numpy as np


def shares_of(logits):
    shares = np.exp(logits - logits.max())
    return shares / shares.sum()


def entropy(logits):
    shares = shares_of(logits)
    return -(shares[shares > 0] * np.log(shares[shares > 0])).sum()


def window(history, last_n):
    return history if last_n < 0 else history[max(0, len(history) - last_n) :]


def longest_repeats(history, reach):
    """Finds, for each token, the longest end of the history that it has followed before."""
    longest = {}
    for at, token in enumerate(history):
        runs = [n for n in range(min(at, reach) + 1) if history[at - n : at] == history[len(history) - n :]]
        longest[token] = max(longest.get(token, 0), *runs)
    return longest


def distribution(logits, s, history=(), reach=2048, breakers=()):
    """Returns the probability of each token, if XTC acts always or never."""
    logits = np.array(logits, np.float64)
    history = list(history)
    for name in s.samplers:
        ranked = [token for token in np.argsort(-logits, kind="stable") if logits[token] > -np.inf]
        shares = shares_of(logits)
        least = max(1, s.min_keep)
        kept = ranked
        if name == "penalties":
            recent = window(history, s.repeat_last_n)
            for token in set(recent):
                logits[token] *= 1 / s.repeat_penalty if logits[token] > 0 else s.repeat_penalty
                logits[token] -= s.presence_penalty + recent.count(token) * s.frequency_penalty
        elif name == "dry" and s.dry_multiplier:
            for token, run in longest_repeats(window(history, s.dry_penalty_last_n), reach).items():
                if run >= s.dry_allowed_length and token not in breakers:
                    logits[token] -= s.dry_multiplier * s.dry_base ** (run - s.dry_allowed_length)
        elif name == "top_n_sigma" and s.top_n_sigma > 0:
            kept = [t for t in ranked if logits[t] >= logits.max() - s.top_n_sigma * logits[ranked].std()]
        elif name == "top_k" and s.top_k > 0:
            kept = ranked[: s.top_k]
        elif name == "typ_p" and s.typical_p < 1:
            usual = entropy(logits) + np.log(shares.max()) - logits.max()
            order = sorted(ranked, key=lambda token: abs(logits[token] + usual))
            kept = order[: max(least, 1 + (np.cumsum(shares[order]) <= s.typical_p).sum())]
        elif name == "top_p" and s.top_p < 1:
            kept = ranked[: max(least, 1 + (np.cumsum(shares[ranked]) < s.top_p).sum())]
        elif name == "min_p":
            kept = ranked[: max(least, (shares >= s.min_p * shares.max()).sum())]
        elif name == "xtc" and s.xtc_probability:
            rest = ranked[max(0, (shares[ranked] >= s.xtc_threshold).sum() - 1) :]
            kept = rest if len(rest) >= least else ranked
        elif name == "temperature":
            value = s.temperature
            if s.dynatemp_range and len(ranked) > 1:
                low = max(0, value - s.dynatemp_range)
                relative_entropy = entropy(logits) / np.log(len(ranked))
                value = low + (value + s.dynatemp_range - low) * relative_entropy**s.dynatemp_exponent
            logits, kept = (logits / value, ranked) if value else (logits, ranked[:1])
        logits[np.setdiff1d(ranked, kept).astype(int)] = -np.inf
    return shares_of(logits)
