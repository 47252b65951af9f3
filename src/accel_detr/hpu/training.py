"""optimum-habana's Trainer."""

import os

from accel_detr.backend import TrainerKit
from accel_detr.errors import BackendUnavailableError, one_line
from accel_detr.hpu import bridge, mode


def gaudi_trainer_kit() -> TrainerKit:
    is_lazy = bridge.get().is_lazy
    os.environ[mode.VARIABLE] = str(
        int(is_lazy)
    )  # optimum-habana takes an unset one for lazy, whatever the bridge does
    try:
        from optimum.habana import GaudiConfig, GaudiTrainer, GaudiTrainingArguments
    except Exception as error:  # with transformers 5 it fails in many ways
        raise BackendUnavailableError(
            f"Training on a Gaudi needs optimum-habana, which does not import ({one_line(error)}). "
            "Install this package with its hpu extra."
        ) from error
    # Autocast is left to `optimize`, and the optimizer is ours.
    options = {"use_habana": True, "use_lazy_mode": is_lazy, "ddp_find_unused_parameters": True}
    return TrainerKit(GaudiTrainer, GaudiTrainingArguments, options, {"gaudi_config": GaudiConfig()})
