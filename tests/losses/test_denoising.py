import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.rt_detr.modeling_rt_detr import get_contrastive_denoising_training_group

from accel_detr import pad_targets
from accel_detr.losses.denoising import Layout, make_denoising_group
from accel_detr.losses.matching import Targets
from accel_detr.reference.boxes import corners
from tests.support.tiny import random_labels

CLASSES, QUERIES = 50, 5


def group_for(labels, num_denoising=20, label_noise=0.0, box_noise=0.0, embed=lambda classes: classes):
    config = SimpleNamespace(
        num_labels=CLASSES,
        num_queries=QUERIES,
        num_denoising=num_denoising,
        label_noise_ratio=label_noise,
        box_noise_scale=box_noise,
    )
    targets = Targets.of(pad_targets(labels), CLASSES, torch.device("cpu"), torch.float32)
    group = make_denoising_group(targets, config, embed)
    return group, Layout.of(targets.counts, group.meta["dn_num_split"][0], num_denoising), targets


@pytest.mark.parametrize("seed", range(20))
def test_without_noise_the_used_slots_are_stocks(seed):
    draw = random.Random(seed)
    labels = random_labels([draw.randint(1, 30), draw.randint(0, 8), 0], seed, size=(1, 1))
    group, layout, _ = group_for(labels)
    classes, boxes, mask, meta = get_contrastive_denoising_training_group(
        labels, CLASSES, QUERIES, nn.Identity(), 20, 0, 1e-12
    )

    used = int(meta["dn_num_split"][0])
    assert layout.used.tolist() == [slot < used for slot in range(len(layout.used))]
    assert layout.groups == meta["dn_num_group"]
    assert torch.equal(group.queries[:, :used], classes.long())
    assert_close(group.box_logits[:, :used], boxes, rtol=1e-4, atol=1e-4)
    for image, positives in enumerate(meta["dn_positive_idx"]):
        assert torch.equal((layout.target_of_query[image] >= 0).nonzero()[:, 0], positives)

    kept = torch.cat([layout.used, torch.ones(QUERIES, dtype=torch.bool)])
    hidden = group.attention_mask != 0
    assert torch.equal(hidden[kept][:, kept], mask != 0)
    assert hidden[kept][:, ~kept].all()
    assert not hidden.diagonal().any()


def test_the_shape_depends_on_the_bucket_alone():
    groups = [group_for(random_labels(counts))[0] for counts in ((0, 0), (1, 0), (3, 8), (16, 2))]
    assert {(group.box_logits.shape, group.attention_mask.shape) for group in groups} == {((2, 40, 4), (45, 45))}
    assert all(group.box_logits.isfinite().all() for group in groups)


def test_positives_move_less_than_half_a_box_and_negatives_more():
    group, layout, targets = group_for(random_labels((4, 2)), 2000, box_noise=0.4)
    true = targets.boxes[:, layout.target]
    shift = corners(group.box_logits.sigmoid()) - corners(true)
    reach = shift / (0.4 * true[..., 2:] / 2).repeat(1, 1, 2)
    for negative, (low, high) in ((False, (0, 1)), (True, (1, 2))):
        moves = reach[layout.occupied & (layout.negative == negative)]
        assert (moves.abs().min(), moves.abs().max()) == pytest.approx((low, high), abs=0.01)
        assert moves.abs().mean() == pytest.approx(low + 0.5, abs=0.02)
        assert (moves > 0).float().mean() == pytest.approx(0.5, abs=0.02)


def test_half_the_ratio_of_classes_is_redrawn_and_empty_slots_never_are():
    group, layout, targets = group_for(random_labels((4, 2)), 2000, label_noise=0.5)
    changed = (group.queries != targets.classes[:, layout.target])[layout.occupied]
    assert changed.float().mean() == pytest.approx(0.25 * (1 - 1 / CLASSES), abs=0.02)
    assert set(group.queries[layout.occupied].tolist()) == set(range(CLASSES))
    assert (group.queries[~layout.occupied] == CLASSES).all()
