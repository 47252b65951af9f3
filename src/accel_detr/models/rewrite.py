"""Applies a family's row of the table to one model."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

from accel_detr.engine import fusion, kernel_layers, mixed_precision
from accel_detr.engine.mixed_precision import Float32Head
from accel_detr.engine.overrides import Override, add, install, stock_class
from accel_detr.engine.runtime import Runtime
from accel_detr.errors import UnsupportedModelError
from accel_detr.models import int8_policy
from accel_detr.models.families import FAMILIES, Family, family_of, installed_families, is_of_class
from accel_detr.models.layers import blocks
from accel_detr.models.layers.heads import PredictionHead
from accel_detr.models.root import Root

#: The modules that compute coordinates between islands. Class names, less the family's prefix.
_GEOMETRIC = (
    "Model",
    "Encoder",
    "HybridEncoder",
    "Decoder",
    "PixelLevelModule",
    "PixelDecoder",
    "PixelDecoderEncoderOnly",
)


def find_detector(model: nn.Module) -> tuple[nn.Module, Family]:
    """Return the Hugging Face model in `model`, and its family. PEFT, DDP or a module of the user's may wrap it."""
    found = list(_outermost_supported(model)) if isinstance(model, nn.Module) else []
    if not found:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        what = type(model).__name__ + (f" (model type {model_type!r})" if model_type else "")
        raise UnsupportedModelError(f"Cannot optimize a {what}. {supported_models()}")
    if len(set(found)) > 1:
        raise UnsupportedModelError(f"This {type(model).__name__} holds {len(found)} models. Pass each one by itself.")
    return found[0], family_of(found[0].config)  # type: ignore[union-attr, index]


def supported_models() -> str:
    return f"Supported transformers models: {', '.join(family.title for family in installed_families().values())}."


def _outermost_supported(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            yield from _outermost_supported(child)
    elif module.config.model_type in FAMILIES:
        yield module


def check_rewritable(detector: nn.Module, family: Family) -> None:
    is_whole = type(detector).__name__ in (f"{family.prefix}Model", family.model_class, family.mask_class)
    if _override_for(detector, family) is not None and not is_whole:
        raise UnsupportedModelError(f"{type(detector).__name__} is part of a model. Pass the whole model.")
    if any(hasattr(module, "_hf_hook") for module in detector.modules()):
        raise UnsupportedModelError(
            "This model is spread over devices or offloaded by Accelerate. Load it without device_map."
        )


def rewrite(detector: nn.Module, family: Family, runtime: Runtime) -> None:
    if is_of_class(detector, family.model_class):
        runtime.criterion = family.criterion
    elif is_of_class(detector, family.mask_class) and _override_for(detector, family):  # which calls that loss
        runtime.criterion = family.mask_criterion
    for module in detector.modules():
        override = _override_for(module, family)
        if module is detector:
            overrides = [Root] if override is None else [Root, override]
            install(module, runtime, *overrides)
        elif override is not None:
            install(module, runtime, override)
    for head in _float32_heads(detector, family):
        if not isinstance(head, Override):  # heads are often shared
            install(head, runtime, Float32Head)
    if runtime.backend.has_dense_kernels() or runtime.backend.fuses_surroundings():
        _add_kernel_layers(detector, family, runtime)
    fusion.install_regions(detector, runtime)
    if runtime.backend.autocasts_arithmetic:
        for block in blocks_of(detector, family.prefix):
            if not isinstance(block, Float32Head | mixed_precision.Island):
                add(block, runtime, mixed_precision.Island)


def _add_kernel_layers(detector: nn.Module, family: Family, runtime: Runtime) -> None:
    float_layers = int8_policy.float_layers(detector, family, runtime.precision)
    overrides = kernel_layers.OVERRIDES if runtime.backend.has_dense_kernels() else kernel_layers.SMALL_OVERRIDES
    for module in detector.modules():
        override = overrides.get(stock_class(module))
        if override is kernel_layers.Linear:
            override = float_layers.get(module, kernel_layers.Linear)
        elif kernel_layers.PatchEmbedding._fits(module):
            override = kernel_layers.PatchEmbedding
        elif isinstance(module, Float32Head) and blocks.is_layer_list(module):
            override = PredictionHead
        if override is not None:
            add(module, runtime, override)


def _override_for(module: nn.Module, family: Family) -> type[Override] | None:
    kind = type(module)
    if not kind.__module__.startswith("transformers.models."):  # a user's subclass may compute something else
        return None
    override = family.overrides.get(kind.__name__.removeprefix(family.prefix))
    return override if override and override._fits(module) else None


def _float32_heads(detector: nn.Module, family: Family) -> Iterator[nn.Module]:
    for parent in detector.modules():
        for name, child in parent.named_children():
            if name in family.float32_heads:
                yield from _heads_in(child)


def _heads_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the head, or each head of a container, and the heads inside PEFT's wrappers.

    The wrapped ones are what is left after an adapter is merged.
    """
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if not is_container:
        yield module
    for name, child in module.named_children():
        if is_container or name in ("modules_to_save", "original_module", "base_layer"):
            yield from _heads_in(child)


def blocks_of(module: nn.Module, prefix: str) -> Iterator[nn.Module]:
    for child in module.children():
        name = type(child).__name__
        if (
            isinstance(child, nn.ModuleList | nn.ModuleDict)
            or name.removeprefix(prefix) in _GEOMETRIC
            or name == prefix + "ForObjectDetection"
        ):
            yield from blocks_of(child, prefix)
        else:
            yield child
