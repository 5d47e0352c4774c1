"""Rewrites tests/expected/tiny_drafts.npz with the logits of transformers' `MtpModel` and of the `dflash` package.

Run it from the environment of make_expected.py, after `pip install --no-deps dflash==0.1.0`.
"""

import runpy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from make_expected import TESTS, load
from safetensors.torch import load_file
from transformers import Qwen3Config
from transformers.modeling_layers import MtpModel

TINY, TINY_DFLASH = (runpy.run_path(str(TESTS / name)) for name in ("tiny.py", "tiny_dflash.py"))
TEXTS = np.random.RandomState(5).randint(256, size=(2, 70)).astype(np.int32)
# Two rounds of two sequences: the text, the anchor's position and the number of drafts. Some cross a page's end.
DRAFTS = [(1, 29, 6), (0, 62, 4), (0, 65, 7), (1, 30, 2)]
_MTP_NAMES = {
    "mtp.layers.0.": "mtp_block.",
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "post_norm.",
    "mtp.fc_embedding.": "e_proj.",
    "mtp.fc_hidden.": "h_proj.",
    "mtp.hyper_connection_mixer.": "hyper_connection_mixer.",
}

# The tokens up to the anchor, and a length -> the drafts, and the logits that each was drawn from.
Drafter = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]


def load_mtp(folder: Path, name: str) -> Drafter:
    target, pattern = (load(TINY["write_checkpoint"](folder, name, mtp_num_hidden_layers=1)) for _ in range(2))
    kind, last = next((kind, i) for i, kind in enumerate(pattern.config.layer_types) if kind != "linear_attention")
    pattern.config.num_mtp_layers = 1
    pattern.config.mtp_layer_types = [kind]
    del pattern.model.layers[last + 1 :]  # the block takes its classes from the last layer, which must have attention
    mtp = MtpModel(pattern, 1).eval()
    stored = load_file(folder / "model.safetensors")
    mtp.tie_with_main_model(target)
    mtp.layers[0].load_state_dict(
        {key.replace(old, new): w for old, new in _MTP_NAMES.items() for key, w in stored.items() if old in key}
    )
    return partial(draft_mtp, target, mtp)


def draft_mtp(target: Any, mtp: Any, tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`MtpModel.forward` drafts once for each block that it has, and leaves position 0 out. So this loop is ours."""
    _, hidden = with_streams(target.model, lambda: target.model(tokens[None, :-1]).last_hidden_state)
    logits = []
    hidden = torch.cat([torch.zeros_like(hidden[:1]), hidden])
    for _ in range(length):
        step = partial(mtp.forward_layer, 0, hidden[None], torch.arange(len(tokens))[None], None, tokens[None])
        result, carried = with_streams(mtp.layers[0], step)
        logits.append(mtp.shared_head(result[-1:]))
        hidden = torch.cat([hidden, carried[-1:]])
        tokens = torch.cat([tokens, logits[-1].argmax(-1)])
    return tokens[-length:], torch.cat(logits)


def with_streams(module: Any, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The hidden states for the head, and those for the MTP block: the streams before their last mixer, if any."""
    seen = []
    mixer = getattr(module, "hyper_connection_mixer", torch.nn.Identity())
    with mixer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        result = run()
    return result[0], [*seen, result][0][0]


def load_dflash(folder: Path, settings: dict[str, Any]) -> Drafter:
    target = load(TINY["write_checkpoint"](folder, "qwen35"))
    config = Qwen3Config(num_target_layers=target.config.num_hidden_layers, **settings)
    model = (DFlash2DraftModel if "selector_rank" in settings else DFlashDraftModel)(config).eval()
    weights = {name: torch.tensor(values) for name, values in TINY_DFLASH["weights_of"](settings).items()}
    # The package always borrows the embedding and the head, and knows no reduced vocabulary.
    table = weights.pop("embed_tokens.weight", target.model.embed_tokens.weight)
    head = weights.pop("lm_head.weight", target.lm_head.weight)
    ids = weights.pop("d2t", torch.arange(len(table)))
    model.load_state_dict(weights)

    def draft(tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        states = target(tokens[None, :-1], output_hidden_states=True).hidden_states
        block = torch.tensor([[tokens[-1], *[model.mask_token_id] * length]])
        hidden = model(
            target_hidden=extract_context_feature(states, model.target_layer_ids),
            noise_embedding=table[block] * settings.get("input_embedding_scale", 1.0),
            position_ids=torch.arange(len(tokens) + length)[None],
        )[:, 1:]
        logits = torch.full((length, len(table)), -torch.inf)
        logits[:, ids] = model.compute_logits(hidden, lambda x: x @ head.T)[0]
        if "selector_rank" not in settings:
            return logits.argmax(-1), logits
        # The selector shows its scores only as probabilities, so these are log-probabilities.
        path, candidates, shares = model.candidate_selector.select(hidden, logits[None], tokens[-1:], 1.0)
        return path[0], torch.full_like(logits, -torch.inf).scatter(1, candidates[0], shares[0].log())

    return draft


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    loaders = {f"{name}-mtp": partial(load_mtp, name=name) for name in ("qwen35", "qwen35moe", "qwen4exp")}
    loaders |= {name: partial(load_dflash, settings=config) for name, config in TINY_DFLASH["DRAFTERS"].items()}
    expected: dict[str, Any] = {"texts": TEXTS, "drafts": np.array(DRAFTS, np.int32)}
    for name, loader in loaders.items():
        with tempfile.TemporaryDirectory() as folder:
            draft = loader(Path(folder))
            results = [draft(torch.tensor(TEXTS[text, : at + 1]).long(), length) for text, at, length in DRAFTS]
        expected[f"{name} tokens"], expected[name] = (torch.cat(parts).numpy() for parts in zip(*results, strict=True))
    np.savez_compressed(TESTS / "expected/tiny_drafts.npz", **expected)


if __name__ == "__main__":
    main()
