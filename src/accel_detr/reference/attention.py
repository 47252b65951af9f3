"""Dense attention, written out."""

import torch
from torch import Tensor
from torch.nn import functional as F


def attention_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    """Return what `Backend.attention` does, and the [B,H,Q,K] weights that fused kernels never form."""
    scores = query @ key.transpose(-1, -2) * scale
    if mask is not None:
        scores = scores + mask
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32)).to(value.dtype)
    return F.dropout(weights, dropout) @ value, weights
