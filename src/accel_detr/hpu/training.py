"""transformers' Trainer, with what a Gaudi's bridge needs."""

from typing import Any

from torch import Tensor, nn

from accel_detr.backend import Backend, TrainerKit
from accel_detr.hpu import bridge


def state_on_cpu(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state dict on the CPU, with tied weights still tied.

    Saving finds tied weights by their storage, which lazy tensors lack. So each is copied only once.
    """
    state = model.state_dict(keep_vars=True)
    copies = {key: tensor.detach().cpu() for key, tensor in {id(t): t for t in state.values()}.items()}
    return {name: copies[id(tensor)] for name, tensor in state.items()}


def plain_trainer_kit(backend: Backend) -> TrainerKit:
    import transformers

    class HpuTrainer(transformers.Trainer):
        def train(self, *args: Any, **kwargs: Any) -> Any:
            if bridge.get().is_lazy:  # our few shapes each get an exact recipe, and not one for a range of shapes
                bridge.get().hpu.disable_dynamic_shape()
            return super().train(*args, **kwargs)

        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            loss = super().training_step(*args, **kwargs)
            backend.mark_step()  # so that a backward is the same graph whether or not a step follows
            return loss

        def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
            super()._save(output_dir, state_on_cpu(self.model) if state_dict is None else state_dict)

        def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
            super()._load_optimizer_and_scheduler(checkpoint)
            for group in self.optimizer.param_groups:  # the run may have begun on another device
                if group.get("fused"):
                    group["fused"] = False
            for state in self.optimizer.state.values():  # AdamW reads each count on the host in every step
                if isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].cpu()

    # From torch 2.8 on, the default is fused. Accelerate chooses HCCL by itself.
    return TrainerKit(HpuTrainer, transformers.TrainingArguments, {"optim": "adamw_torch"}, {})
