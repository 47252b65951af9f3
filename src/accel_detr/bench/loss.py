"""Matching and the loss, forward and backward, on random predictions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel_detr import registry
from accel_detr.bench.result import Comparison, describe_device
from accel_detr.bench.stock import HAS_CURRENT_LOSSES, stock_loss
from accel_detr.bench.timing import time_side_by_side
from accel_detr.common.difference import Difference
from accel_detr.errors import AccelDetrError, InputError
from accel_detr.losses.d_fine import DFineCriterion
from accel_detr.losses.detr import CrossEntropyCriterion
from accel_detr.losses.grounding_dino import PhraseCriterion
from accel_detr.losses.lw_detr import GroupedCriterion
from accel_detr.losses.rt_detr import VarifocalCriterion
from accel_detr.models.families import family_of


class LossProblem:
    """Random labels, and random predictions in the form in which a model hands them to its loss."""

    def __init__(self, config: Any, counts: list[int], device: torch.device, seed: int = 0) -> None:
        self.config, self._device = config, device
        self._generator = torch.Generator().manual_seed(seed)
        self._classes = min(
            config.num_labels, (getattr(config, "max_text_len", 2**31) - 2) // 3
        )  # a prompt must hold them
        self.labels = [
            {"class_labels": (self._uniform(count) * self._classes).long(), "boxes": self._boxes(count)}
            for count in counts
        ]
        criterion = family_of(config).criterion
        assert criterion is not None
        self._batch_first = issubclass(criterion, VarifocalCriterion)
        self._meta = self._denoising_meta(counts) if self._batch_first else None

        batch, layers, queries = len(counts), config.decoder_layers, config.num_queries
        classes = config.num_labels + (criterion is CrossEntropyCriterion)
        queries *= config.group_detr if criterion is GroupedCriterion else 1
        classes = config.max_text_len if criterion is PhraseCriterion else classes
        grid = (layers, batch, queries)
        self.predictions: dict[str, Tensor] = {}
        if self._batch_first:
            width = queries + (self._meta["dn_num_split"][0] if self._meta else 0)
            grid = (batch, layers + issubclass(criterion, DFineCriterion), width)
            self.predictions["enc_topk_logits"] = self._logits(batch, queries, classes)
            self.predictions["enc_topk_bboxes"] = self._boxes(batch, queries)
            if issubclass(criterion, DFineCriterion):
                self.predictions["predicted_corners"] = self._logits(batch, layers, width, 4 * config.max_num_bins + 4)
                self.predictions["initial_reference_points"] = self._boxes(batch, layers, width)
        self.predictions |= {"outputs_class": self._logits(*grid, classes), "outputs_coord": self._boxes(*grid)}
        if criterion is CrossEntropyCriterion:  # these models run their heads on the final layer a second time
            self.predictions |= {"logits": self._logits(*grid[1:], classes), "pred_boxes": self._boxes(*grid[1:])}
        if criterion is GroupedCriterion:
            self.predictions["enc_outputs_class"] = self._logits(batch, queries, classes)
            self.predictions["enc_outputs_coord"] = self._boxes(batch, queries)
        self._prompt = self._add_prompt(batch, queries) if criterion is PhraseCriterion else ()

    def _add_prompt(self, batch: int, queries: int) -> tuple[Any, ...]:
        """Add a prompt with a phrase of two tokens for each class. Return transformers' label maps and text mask."""
        self.predictions["encoder_logits"] = self._logits(batch, queries, self.config.max_text_len)
        self.predictions["encoder_pred_boxes"] = self._boxes(batch, queries)
        token, phrase = (torch.arange(n, device=self._device) for n in (self.config.max_text_len, self._classes))
        is_text = token < 3 * len(phrase) + 2
        for name in ("outputs_class", "encoder_logits"):
            self.predictions[name].masked_fill_(~is_text, -torch.inf)
        label_map = ((token // 3 == phrase[:, None]) & (token % 3 > 0)).long()
        return (label_map,) * batch, is_text.expand(batch, queries, -1)

    def solve(
        self, loss_function: Callable[..., Any], labels: Any = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], Any]:
        """Run a loss function forward and backward.

        Return the loss and its terms, the gradient of each prediction that has one, and the auxiliary outputs.
        """
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in self.predictions.items()}
        stacks = dict(leaves)
        logits, boxes = (
            stacks.pop(final) if final in stacks else stacks[stack].select(int(self._batch_first), -1)
            for final, stack in (("logits", "outputs_class"), ("pred_boxes", "outputs_coord"))
        )
        extras = {"denoising_meta_values": self._meta} if self._batch_first else {}
        labels = self.labels if labels is None else labels
        loss, terms, auxiliary = loss_function(
            logits, labels, self._device, boxes, self.config, *self._prompt, **stacks, **extras
        )
        loss.backward()
        return {"loss": loss, **terms}, {name: t.grad for name, t in leaves.items() if t.grad is not None}, auxiliary

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._device)

    def _logits(self, *shape: int) -> Tensor:
        return 8 * self._uniform(*shape) - 6

    def _boxes(self, *shape: int) -> Tensor:
        return torch.cat([0.2 + 0.6 * self._uniform(*shape, 2), 0.05 + 0.5 * self._uniform(*shape, 2)], -1)

    def _denoising_meta(self, counts: list[int]) -> dict[str, Any] | None:
        most = max(counts)
        if not most or not self.config.num_denoising:
            return None
        groups = max(1, self.config.num_denoising // most)
        starts = torch.arange(groups, device=self._device)[:, None] * 2 * most
        return {
            "dn_positive_idx": [(starts + torch.arange(count, device=self._device)).flatten() for count in counts],
            "dn_num_group": groups,
            "dn_num_split": [2 * most * groups, self.config.num_queries],
        }


def bench_loss(config: Any, batch: int, boxes: int, runs: int, backend: str) -> Comparison:
    """Time and compare our loss and transformers', forward and backward.

    Both sides get transformers' list of labels, so padding and checking it is part of our time.
    """
    family = family_of(config)
    if family.criterion is None:
        raise InputError(f"{family.title} keeps transformers' loss, so there is nothing to compare.")
    if issubclass(family.criterion, VarifocalCriterion) and not HAS_CURRENT_LOSSES:
        raise InputError(f"This transformers may compute {family.title}'s loss wrongly. Compare with 5.27 or newer.")
    chosen = registry.select(backend, torch.device("cpu")).backend
    device = chosen.device_for(torch.device("cpu"))
    problem = LossProblem(config, [boxes] * batch, device)
    solver_calls = 0

    def solver(cost: Tensor, counts: Tensor) -> Tensor:
        nonlocal solver_calls
        solver_calls += 1
        return chosen.linear_assignment(cost, counts)

    def run(loss_function: Callable[..., Any]) -> Any:
        result = problem.solve(loss_function)
        chosen.synchronize(device)
        return result

    criterion = family.criterion(solver)
    timings = time_side_by_side({"optimized": lambda: run(criterion), "stock": lambda: run(stock_loss(config))}, runs)
    solver_calls = 0
    (expected, expected_gradients, _), (actual, actual_gradients, _) = run(stock_loss(config)), run(criterion)
    if solver_calls != 1:
        raise AccelDetrError(f"One step called the solver {solver_calls} times.")
    wanted, got = (
        torch.cat([g[name].flatten() for name in expected_gradients]) for g in (expected_gradients, actual_gradients)
    )
    return Comparison(
        work=f"{family.title} loss forward and backward, {config.decoder_layers} layers, "
        f"batch {batch}, {boxes} boxes each",
        setup=f"{chosen.name} backend, fp32; {describe_device(device)}",
        stock=timings["stock"],
        optimized=timings["optimized"],
        differences={
            "loss": Difference.by_norm(expected["loss"], actual["loss"], 1e-5),
            "gradients": Difference.by_norm(wanted, got, 1e-5),
        },
        fast_paths=f"{criterion.summary}; solver calls: {solver_calls}",
    )
