import torch

from habana_frameworks.torch import hpu
from habana_frameworks.torch.utils.internal import is_lazy

torch.hpu = hpu  # from which transformers and Accelerate learn of the device
if is_lazy():
    from habana_frameworks.torch import core  # noqa: F401
