"""The five models that the GPU benchmarks count and time, with random weights."""

from typing import Any, NamedTuple

import torch
import transformers

from accel_detr.bench.synthetic import family_config
from accel_detr.models.families import FAMILIES


class Case(NamedTuple):
    family: str
    size: tuple[int, int]

    def config(self) -> Any:
        return family_config(self.family, **_SETTINGS.get(self.family, dict)())

    def uninitialised(self, device: str) -> Any:
        with torch.device("meta"):
            model = getattr(transformers, FAMILIES[self.family].model_class)(self.config())
        return model.to_empty(device=device).eval()


def _rf_detr_medium() -> dict[str, Any]:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 16, "image_size": 576, "num_windows": 2}
    backbone = transformers.AutoConfig.for_model("rf_detr_dinov2", **sizes, out_indices=[3, 6, 9, 12])
    return {"backbone_config": backbone, "decoder_layers": 4, "decoder_n_points": 2}


_SETTINGS = {"rf_detr": _rf_detr_medium}
_ALL = {
    "DETR-R50": Case("detr", (800, 1066)),
    "Deformable-DETR": Case("deformable_detr", (800, 1066)),
    "RT-DETR-R50": Case("rt_detr", (640, 640)),
    "D-FINE-L": Case("d_fine", (640, 640)),
    "RF-DETR-M": Case("rf_detr", (576, 576)),
}
CASES = {name: case for name, case in _ALL.items() if case.family in transformers.CONFIG_MAPPING}
