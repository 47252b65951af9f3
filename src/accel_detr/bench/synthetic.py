"""Models with random weights and inputs to match, for timing and comparing where there is no checkpoint."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from accel_detr.engine.fusion.folding import is_foldable_norm
from accel_detr.errors import UnsupportedModelError
from accel_detr.models.families import FAMILIES, family_of, installed_families

# BERT's ids for two phrases: [CLS] x x . x x x . [SEP]
_PROMPT = [101, 1037, 1038, 1012, 1037, 1039, 1040, 1012, 102]


def family_config(model_type: str, **settings: Any) -> Any:
    """Return the config of the family's default architecture, with nothing to download."""
    families = {name.replace("-", "_"): name for name in installed_families()}
    name = families.get(model_type.replace("-", "_"))
    if name is None:
        raise UnsupportedModelError(f"Unknown family {model_type!r}. Choose one of: {', '.join(families)}.")
    config = transformers.AutoConfig.for_model(name, **{**FAMILIES[name].config_completions, **settings})
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False
    return config


def random_model(config: Any, model_class: str | None = None, seed: int = 0) -> Any:
    """Return a random model in eval mode, in which every weight matters.

    Freshly initialised models have identity norms and layers of zeros, behind which a wrong kernel would go unseen.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(transformers, model_class or installed_families()[config.model_type].model_class)(config)
        for module in model.modules():
            _randomise(module)
        _keep_activations_in_range(model.eval())
    return model


def random_inputs(config: Any, batch: int, height: int, width: int, seed: int = 0) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)
    inputs: dict[str, Any] = {"pixel_values": torch.randn(batch, 3, height, width, generator=generator)}
    kind = family_of(config).inputs
    if kind == "pixels":
        return inputs
    if kind == "classes and task":
        words = {"classes": (3 * batch, 4), "tasks": (batch, 8)}  # three classes for each image
        for name, shape in words.items():
            inputs[f"{name}_input_ids"] = torch.randint(1, config.text_config.vocab_size, shape, generator=generator)
            inputs[f"{name}_attention_mask"] = torch.ones(shape, dtype=torch.long)
        return inputs | {"classes_structure": torch.full((batch,), 3)}
    inputs["pixel_mask"] = torch.ones(batch, height, width, dtype=torch.long)
    if kind == "prompt":
        inputs["input_ids"] = torch.tensor([_PROMPT] * batch)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs


def _randomise(module: Any) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d):
        module.weight.normal_(std=module.weight[0].numel() ** -0.5)
    elif isinstance(module, nn.Embedding):
        module.weight.normal_()
    elif "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), Tensor):
        module.weight.uniform_(0.7, 1.3)
    if isinstance(getattr(module, "bias", None), Tensor):
        module.bias.normal_(std=0.1)
    for name, parameter in module.named_parameters(recurse=False):
        # Mask2Former leaves its level embedding uninitialised; layer scales and bias tables start near zero.
        if name == "level_embed" or (parameter.abs() < 1e-3).all():
            parameter.normal_(std=0.3)


def _keep_activations_in_range(model: Any) -> None:
    """Give each batch norm statistics of its input's scale, as training would, so that depth changes no scale."""

    def calibrate(norm: Any, inputs: tuple[Tensor]) -> None:
        power = inputs[0].square().mean()
        norm.running_var.uniform_(0.7, 1.3).mul_(power)
        norm.running_mean.normal_(std=0.1).mul_(power.sqrt())

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in model.modules() if is_foldable_norm(norm)]
    if hooks:
        side = getattr(model.config, "image_size", family_of(model.config).smallest_side)
        strides = getattr(model.config, "feat_strides", None)
        while strides and sum((side // stride) ** 2 for stride in strides) < model.config.num_queries:
            side *= 2
        model(**random_inputs(model.config, 1, side, side))
    for hook in hooks:
        hook.remove()
