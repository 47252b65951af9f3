"""Gives a detector other classes, and keeps what it knows of those that it has already."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.data.class_names import ids_named

_HEADS = ("class_labels_classifier", "class_embed", "enc_score_head", "enc_out_class_embed", "denoising_class_embed")


@torch.no_grad()
def replace_classes(model: Any, names: Sequence[str]) -> list[str]:
    """Returns the names that the model knew. A new class starts at random, around the average of the old ones."""
    config, count = model.config, model.config.num_labels
    known = [next(iter(ids_named(name, config.id2label)), None) for name in names]
    # Two-stage Deformable DETR picks proposals by its last head's first score, whatever that class is.
    proposals = model.class_embed[-1].weight if config.model_type == "deformable_detr" and config.two_stage else None
    replaced: dict[Tensor, nn.Parameter] = {}  # heads often share their parameters
    for layer in class_heads(model):
        rows = [0, *known[1:]] if layer.weight is proposals else known
        for kind, old in list(layer.named_parameters(recurse=False)):
            if old not in replaced:
                replaced[old] = nn.Parameter(_rows(old, rows, count))
            setattr(layer, kind, replaced[old])
        if isinstance(layer, nn.Embedding):
            layer.num_embeddings, layer.padding_idx = len(layer.weight), len(names)
        else:
            layer.out_features = len(layer.weight)
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    return [name for name, row in zip(names, known, strict=True) if row is not None]


def class_heads(model: nn.Module) -> list[Any]:
    named = model.named_modules(remove_duplicate=False)
    return list(dict.fromkeys(module for name, module in named if _is_head(name, module)))


def _is_head(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) and name.rstrip(".0123456789").rpartition(".")[2] in _HEADS


def _rows(old: Tensor, known: Sequence[int | None], count: int) -> Tensor:
    """Rows past `count`, for the background or for padding, stay last."""
    classes = old[:count]
    spread = classes.std() if classes.ndim > 1 else 0  # rows that start alike are slow to part
    rows = [classes.mean(0) + spread * torch.randn_like(classes[0]) if row is None else classes[row] for row in known]
    return torch.cat([torch.stack(rows), old[count:]])
