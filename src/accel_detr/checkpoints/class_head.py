"""Gives a detector other classes, and keeps what it knows of those that it has already."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel_detr.labels.class_names import ids_named
from accel_detr.models.families import family_of

_LIFT = 4.0  # of a new class's logit under a softmax
_HANDICAP = 4.0  # of a new class's logit, beside the known class that it copies
_SELECTORS = ("enc_score_head", "enc_out_class_embed")  # their best score picks the positions that become queries
_HEADS = ("class_labels_classifier", "class_embed", "denoising_class_embed", *_SELECTORS)


def known_rows(model: Any, names: Sequence[str]) -> list[int | None]:
    """Return the model's label id for each name, or None for a name that it does not know."""
    return [next(iter(ids_named(name, model.config.id2label)), None) for name in names]


@torch.no_grad()
def replace_classes(model: Any, names: Sequence[str], sources: Sequence[int | None], new: Collection[int] = ()) -> None:
    """Give the model the classes in `names`, in place.

    Each starts as a copy of the old class in `sources`, or at random without one. The classes in `new` only resemble
    their source. They give way to a class that really is that source.
    """
    config, count = model.config, model.config.num_labels
    selectors = _layers_named(model, _SELECTORS)
    proposals = None
    if family_of(config).proposes_by_first_score and config.two_stage:  # whatever class that score is for
        proposals = model.class_embed[-1].weight
    replaced: dict[Tensor, nn.Parameter] = {}  # heads often share their parameters
    for layer in class_heads(model):
        proposes = layer.weight is proposals
        rows = [0, *sources[1:]] if proposes else sources
        for kind, old in list(layer.named_parameters(recurse=False)):
            if old not in replaced:
                if layer in selectors or proposes:
                    replaced[old] = nn.Parameter(_selector_rows(old, rows))
                else:
                    replaced[old] = nn.Parameter(_rows(old, rows, new, count, isinstance(layer, nn.Linear)))
            setattr(layer, kind, replaced[old])
        if isinstance(layer, nn.Embedding):
            layer.num_embeddings, layer.padding_idx = len(layer.weight), len(names)
        else:
            layer.out_features = len(layer.weight)
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}


def class_heads(model: nn.Module) -> list[Any]:
    return _layers_named(model, _HEADS)


def _layers_named(model: nn.Module, names: Collection[str]) -> list[Any]:
    layers = (
        module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear | nn.Embedding) and path.rstrip(".0123456789").rpartition(".")[2] in names
    )
    return list(dict.fromkeys(layers))


def _selector_rows(old: Tensor, sources: Sequence[int | None]) -> Tensor:
    """Return a query selector's new rows: each class's source row, or the average row if it has no source.

    The average class never outscores the best one, where a random row would take the known classes' queries.
    """
    return torch.stack([old.mean(0) if source is None else old[source] for source in sources])


def _rows(old: Tensor, sources: Sequence[int | None], new: Collection[int], count: int, is_score: bool) -> Tensor:
    """Return a class head's new weight or bias, with a row for each source.

    Rows past `count`, for the background or for padding, stay last.
    """
    classes, rest = old[:count], old[count:]
    centre, spread = classes.mean(0), classes.std() if old.ndim > 1 else 0.0  # rows that start alike are slow to part
    if is_score and len(rest):
        # Under a softmax the average class lies far below the background, and would take long to climb. Half way
        # there, a new class still scores higher where the model sees any object. But what it gains, the known classes
        # lose, so beside those the random ones get no lift, and share one class's part.
        has_known = any(source is not None and index not in new for index, source in enumerate(sources))
        lift = -math.log(max(1, sources.count(None))) if has_known else _LIFT
        centre, spread = (centre + rest[0]) / 2 + (lift if old.ndim == 1 else 0), spread / 4
    rows = []
    for index, source in enumerate(sources):
        noise = spread * torch.randn_like(centre)
        # Of the classes with one source, a known one gets the exact copy, or else the first.
        owner = min((other for other, same in enumerate(sources) if same == source), key=new.__contains__)
        if source is None:
            rows.append(centre + noise)
        elif index == owner:
            rows.append(classes[source])
        else:
            gives_way = index in new and owner not in new and old.ndim == 1
            handicap = _HANDICAP if gives_way else 0.0
            rows.append(classes[source] + noise / 4 - handicap)
    return torch.cat([torch.stack(rows), rest])
