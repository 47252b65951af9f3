"""The one place that decides whether a call may take a fast path, and says why not."""

from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from accel_detr.common.autocast import is_autocasting


class FastPath(IntEnum):
    """The kinds of fast path. Each requires all the conditions of those before it."""

    #: One of our registered operators, which autograd and torch.compile understand.
    OPERATOR = 0
    #: A kernel for eager inference, inside the call of its layer.
    KERNEL = 1
    #: A kernel in place of the calls of some modules.
    SHORTCUT = 2
    #: What was derived from a module's weights for eval mode: a fused plan, a packed layer or a graph.
    PREPARED = 3


def allows(path: FastPath, *modules: nn.Module, float32_on: torch.device | None = None) -> bool:
    return obstacle(path, *modules, float32_on=float32_on) is None


def obstacle(path: FastPath, *modules: nn.Module, float32_on: torch.device | None = None) -> str | None:
    """Return the reason that this call may not take the path, or None if it may.

    `modules` are those that a shortcut would not call, or the one whose weights were prepared. `float32_on` is for
    paths that have fp32 only.
    """
    if torch.compiler.is_compiling():
        if _is_exporting():  # the result has to run without this package
            return "torch.export is recording the call"
        return None if path is FastPath.OPERATOR else "torch.compile is tracing the call"
    if torch.jit.is_tracing():
        return "torch.jit.trace is recording the call"
    if _is_transformed():
        return "torch.func and forward-mode derivatives cannot pass through our kernels"
    if path is FastPath.OPERATOR:
        return None
    if torch.is_grad_enabled():
        return "gradients are on; call the model under torch.no_grad()"
    if float32_on is not None and is_autocasting(float32_on):
        return "autocast is on"
    if path is FastPath.KERNEL:
        return None
    if has_global_hooks():
        return "a global forward hook is watching every module"
    if path is FastPath.SHORTCUT:
        return "a module has a hook" if any(map(is_intercepted, modules)) else None
    if any(module.training for module in modules):
        return "the model is in training mode; call model.eval()"
    if any(vars(module).get("_is_replica") for module in modules):
        return "DataParallel copies the model for every call"
    runtime = vars(modules[0]).get("_runtime") if modules else None
    return None if runtime is None else runtime.callers_graph()


def allows_on(tensors: Iterable[Any], path: FastPath, *modules: nn.Module, **options: Any) -> bool:
    """Tell whether work on these tensors alone may take the path, as `allows` does for a call.

    If none of them needs a gradient, the work counts as having gradients off, even in a training step.
    """
    if is_being_recorded() or not torch.is_grad_enabled() or any(t is not None and t.requires_grad for t in tensors):
        return allows(path, *modules, **options)
    with torch.no_grad():
        return allows(path, *modules, **options)


def allows_own_backward() -> bool:
    """Tell whether a call with gradients may run a fused plan, whose backward is our own."""
    if is_being_recorded() or not torch.is_grad_enabled():
        return False
    return allows(FastPath.OPERATOR) and not (has_global_hooks() or _has_global_backward_hooks())


def obstacle_inside(module: nn.Module, harmless: tuple[str, ...] = (), assume_eval: bool = False) -> str | None:
    """Return the reason that a plan or graph may not stand in for this module, or None if it may.

    The module lies inside the one that the plan or graph was prepared for.
    """
    if module.training and not assume_eval:
        return "is in training mode"
    return "has a hook, which a replay would skip" if is_intercepted(module, harmless) else None


def obstacle_inside_step(module: nn.Module, is_root: bool) -> str | None:
    """Return the reason that a training step's graph may not stand in for this module, or None if it may."""
    has_hook = is_intercepted(module, ("transformers.", "accel_detr.")) or _has_backward_hooks(module)
    if has_hook and not is_root:  # which is still called
        return "has a hook, which a replay would skip"
    if vars(module).get("layerdrop") or vars(module).get("gradient_checkpointing"):
        return "drops layers or checkpoints gradients, which is decided on the host"
    return None


def is_being_recorded() -> bool:
    """Tell whether a compiler, exporter or tracer is recording the call. None of them could follow our bookkeeping."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_intercepted(module: nn.Module, harmless: tuple[str, ...] = ()) -> bool:
    """Tell whether the module has a replaced `forward`, or forward hooks from outside the `harmless` packages."""
    return "forward" in module.__dict__ or _has_forward_hooks(module, harmless)


def is_observed(module: nn.Module) -> bool:
    """Tell whether a forward or backward hook of the user's would see this call of the module."""
    if _has_forward_hooks(module, ("transformers.",)) or has_global_hooks():
        return True
    return torch.is_grad_enabled() and (_has_backward_hooks(module) or _has_global_backward_hooks())


def _has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def _has_global_backward_hooks() -> bool:
    tables = ("_global_backward_hooks", "_global_backward_pre_hooks")
    return any([getattr(nn.modules.module, table, None) for table in tables])  # noqa: C419


def is_observed_inside(module: nn.Module) -> bool:
    """Tell whether a descendant has a forward hook of the user's. It avoids `modules()`, which also builds names."""
    pending = list(module._modules.values())
    while pending:
        part = pending.pop()
        if part is not None:
            if (part._forward_hooks or part._forward_pre_hooks) and is_observed(part):
                return True
            pending += part._modules.values()
    return False


def _has_forward_hooks(module: nn.Module, harmless: tuple[str, ...]) -> bool:
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    # In lazy mode, Gaudi's bridge hooks every module to name its operators.
    packages = ("habana_frameworks.", *harmless)
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not all((getattr(hook, "__module__", None) or "").startswith(packages) for hook in hooks)


def has_global_hooks() -> bool:
    tables = ("_global_forward_hooks", "_global_forward_pre_hooks")
    return any(getattr(nn.modules.module, table, None) for table in tables)


@torch.compiler.assume_constant_result  # traced, torch 2.7 would answer yes under torch.compile too
def _is_exporting() -> bool:
    with suppress(AttributeError):  # 2.7 does not set its flag during a strict export
        if torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export:
            return True
    return torch.compiler.is_exporting()


def _is_transformed() -> bool:
    forward_mode = getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0
    return forward_mode or getattr(torch._C, "_are_functorch_transforms_active", bool)()
