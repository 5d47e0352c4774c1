"""Copies of hybrids' files with the fused tensors that newer converters write."""

import gguf
import numpy as np

from tests.edit import edited

FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def fused(source, out):
    """Stacks the rows of every group of tensors that can be fused. Groups of mixed types stay as they are."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    changes = {}
    for block in [name.rsplit(".", 2)[0] for name in tensors if name.endswith("attn_norm.weight")]:
        for whole, roles in FUSIONS.items():
            parts = [tensors.get(f"{block}.{role}.weight") for role in roles]
            if all(parts) and len({part.tensor_type for part in parts}) == 1:
                changes |= dict.fromkeys(part.name for part in parts)
                rows = np.concatenate([part.data for part in parts], axis=-2)
                changes[f"{block}.{whole}.weight"] = rows, parts[0].tensor_type
    assert changes, f"{source} has nothing to fuse"
    return edited(source, out, tensors=changes)
