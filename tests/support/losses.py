"""Loss problems for each criterion. `python -m tests.support.losses` stores transformers 5's answers to them."""

import json
from pathlib import Path

import torch

from accel_detr.backend import Backend
from accel_detr.bench.loss import LossProblem
from accel_detr.bench.stock import HAS_CURRENT_LOSSES, stock_loss
from accel_detr.bench.synthetic import family_config
from accel_detr.models.families import FAMILIES, installed_families

STORED = Path(__file__).parents[1] / "losses/transformers5.json"
KINDS = ("detr", "deformable_detr", "rt_detr", "d_fine", "grounding-dino", "deimv2", "lw_detr")
KINDS = tuple(kind for kind in KINDS if kind in installed_families())


def problem(family, counts=(3, 0, 7), seed=0, **settings):
    usual = {"num_labels": 6, "num_queries": 12, "decoder_layers": 3, "auxiliary_loss": True, "num_denoising": 16}
    usual |= {"group_detr": 3} if family in ("lw_detr", "rf_detr") else {"max_text_len": 24} if "dino" in family else {}
    return LossProblem(family_config(family, **usual | settings), list(counts), torch.device("cpu"), seed)


def criterion(case, **options):
    return FAMILIES[case.config.model_type].criterion(Backend().linear_assignment, **options)


def digest(case, loss_function):
    """Every term, and each gradient's length and its product with a fixed direction."""
    terms, gradients, _ = case.solve(loss_function)
    numbers = {name: term.item() for name, term in terms.items()}
    for name, gradient in gradients.items():
        direction = 1 + torch.arange(gradient.numel()) % 7
        numbers[f"{name} gradient, length"] = gradient.norm().item()
        numbers[f"{name} gradient, weighted"] = (gradient.flatten().double().abs() * direction).sum().item()
    return numbers


if __name__ == "__main__":
    assert HAS_CURRENT_LOSSES
    answers = {family: digest(problem(family), stock_loss(problem(family).config)) for family in KINDS}
    STORED.write_text(json.dumps(answers, indent=1) + "\n")
