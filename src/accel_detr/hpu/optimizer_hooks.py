"""Ends a lazy graph on both sides of every optimizer step, for as long as an optimized model is training."""

from functools import cache
from typing import Any
from weakref import WeakSet

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel_detr.backend import Backend

_training: "WeakSet[Backend]" = WeakSet()


def mark_optimizer_steps(backend: Backend) -> None:
    _install_hooks()
    _training.add(backend)


@cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_mark)  # the backward
    register_optimizer_step_post_hook(_mark)


def _mark(*step: Any) -> None:
    for backend in list(_training)[:1]:
        backend.mark_step()
