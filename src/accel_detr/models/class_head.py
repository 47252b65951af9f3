"""Gives a detector other classes, and keeps what it knows of those that it has already."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.data.class_names import ids_named

_LIFT = 4.0  # of a new class's logit under a softmax
_HEADS = ("class_labels_classifier", "class_embed", "enc_score_head", "enc_out_class_embed", "denoising_class_embed")


def known_rows(model: Any, names: Sequence[str]) -> list[int | None]:
    """The model's label id for each name that it knows."""
    return [next(iter(ids_named(name, model.config.id2label)), None) for name in names]


@torch.no_grad()
def replace_classes(model: Any, names: Sequence[str], sources: Sequence[int | None]) -> None:
    """Each class starts as a copy of the old one in `sources`, or without one at random."""
    config, count = model.config, model.config.num_labels
    # Two-stage Deformable DETR picks proposals by its last head's first score, whatever that class is.
    proposals = model.class_embed[-1].weight if config.model_type == "deformable_detr" and config.two_stage else None
    replaced: dict[Tensor, nn.Parameter] = {}  # heads often share their parameters
    for layer in class_heads(model):
        rows = [0, *sources[1:]] if layer.weight is proposals else sources
        for kind, old in list(layer.named_parameters(recurse=False)):
            if old not in replaced:
                replaced[old] = nn.Parameter(_rows(old, rows, count, isinstance(layer, nn.Linear)))
            setattr(layer, kind, replaced[old])
        if isinstance(layer, nn.Embedding):
            layer.num_embeddings, layer.padding_idx = len(layer.weight), len(names)
        else:
            layer.out_features = len(layer.weight)
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}


def class_heads(model: nn.Module) -> list[Any]:
    named = model.named_modules(remove_duplicate=False)
    return list(dict.fromkeys(module for name, module in named if _is_head(name, module)))


def _is_head(name: str, module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) and name.rstrip(".0123456789").rpartition(".")[2] in _HEADS


def _rows(old: Tensor, sources: Sequence[int | None], count: int, is_score: bool) -> Tensor:
    """Rows past `count`, for the background or for padding, stay last."""
    classes, rest = old[:count], old[count:]
    centre, spread = classes.mean(0), classes.std() if old.ndim > 1 else 0.0  # rows that start alike are slow to part
    if is_score and len(rest):
        # Under a softmax the average class lies far below the background, and would take long to climb. Half way
        # there, a new class still scores higher where the model sees any object.
        centre, spread = (centre + rest[0]) / 2 + (_LIFT if old.ndim == 1 else 0), spread / 4
    rows = []
    for index, source in enumerate(sources):
        noise = spread * torch.randn_like(centre)
        rows.append(centre + noise if source is None else classes[source] + noise / 4 * (source in sources[:index]))
    return torch.cat([torch.stack(rows), rest])
