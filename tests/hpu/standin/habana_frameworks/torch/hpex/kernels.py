import torch

from habana_frameworks.torch import hpu


class FusedSDPA(torch.autograd.Function):
    """Accepts only what the bridge's own tests cover, and like the real one gives the mask no gradient."""

    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
    ):
        if recompute_mode is None:
            torch._dynamo.graph_break()
        assert hpu.get_device_name() != "GAUDI", "the first Gaudi has no such kernel"
        ctx.scale = scale or q.shape[-1] ** -0.5
        assert q.ndim == 4
        assert q.dtype == k.dtype == v.dtype
        assert q.shape[-1] == k.shape[-1] == v.shape[-1]
        assert not is_causal
        with torch.autocast("cpu", enabled=False):
            scores = q @ k.transpose(-1, -2) * ctx.scale
            if attn_mask is not None:
                assert (attn_mask.ndim, len(attn_mask), attn_mask.dtype) == (4, len(q), q.dtype)
                limit = -torch.inf if scale is None else -1.01e9  # optimum-habana, which gives no scale, goes lower
                scores = scores + attn_mask.masked_fill(attn_mask < limit, torch.nan)
            weights = scores.softmax(-1)
            kept = torch.nn.functional.dropout(torch.ones_like(weights), dropout_p)
            ctx.save_for_backward(q, k, v, weights, kept)
            return weights * kept @ v

    @staticmethod
    def backward(ctx, upstream):
        q, k, v, weights, kept = ctx.saved_tensors
        slope = upstream @ v.transpose(-1, -2) * kept
        slope = weights * (slope - (slope * weights).sum(-1, keepdim=True)) * ctx.scale
        grad_v = (weights * kept).transpose(-1, -2) @ upstream
        return slope @ k, slope.transpose(-1, -2) @ q, grad_v, *[None] * 6
