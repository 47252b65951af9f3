"""Models with random weights and inputs to match, for timing and comparing where there is no checkpoint."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from accel_detr.errors import UnsupportedModelError
from accel_detr.models.families import installed_families
from accel_detr.models.fusion.layers import is_foldable_norm


def family_config(model_type: str, **settings: Any) -> Any:
    """The family's default architecture, with nothing to download."""
    families = {name.replace("-", "_"): name for name in installed_families()}
    name = families.get(model_type.replace("-", "_"))
    if name is None:
        raise UnsupportedModelError(f"Unknown family {model_type!r}. Choose one of: {', '.join(families)}.")
    config = transformers.AutoConfig.for_model(name, **settings)
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False
    return config


def random_model(config: Any, model_class: str | None = None, seed: int = 0) -> Any:
    """A model in eval mode in which every weight matters.

    Freshly initialised models have identity norms and layers of zeros, behind which a wrong kernel would go unseen.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(transformers, model_class or installed_families()[config.model_type].model_class)(config)
        for module in model.modules():
            _randomise(module)
        _keep_activations_in_range(model.eval())
    return model


def random_inputs(config: Any, batch: int, height: int, width: int, seed: int = 0) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        "pixel_values": torch.randn(batch, 3, height, width, generator=generator),
        "pixel_mask": torch.ones(batch, height, width, dtype=torch.long),
    }


def _randomise(module: Any) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d):
        module.weight.normal_(std=module.weight[0].numel() ** -0.5)
    elif isinstance(module, nn.Embedding):
        module.weight.normal_()
    elif "Norm" in type(module).__name__ and isinstance(getattr(module, "weight", None), Tensor):
        module.weight.uniform_(0.7, 1.3)
    if isinstance(getattr(module, "bias", None), Tensor):
        module.bias.normal_(std=0.1)


def _keep_activations_in_range(model: Any) -> None:
    """Gives each batch norm statistics of its input's scale, as training would, so that depth changes no scale."""

    def calibrate(norm: Any, inputs: tuple[Tensor]) -> None:
        power = inputs[0].square().mean()
        norm.running_var.uniform_(0.7, 1.3).mul_(power)
        norm.running_mean.normal_(std=0.1).mul_(power.sqrt())

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in model.modules() if is_foldable_norm(norm)]
    if hooks:
        model(**random_inputs(model.config, 1, 192, 192))
    for hook in hooks:
        hook.remove()
