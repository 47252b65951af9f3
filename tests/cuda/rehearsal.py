"""benchmarks/gpu.py on the emulator, at toy sizes, so that a mistake in it costs no GPU time."""

import torch

from benchmarks import gpu
from tests.cuda.emulator.runtime import emulated_gpu
from tests.support.tiny import stock_model


class Toy(gpu.Bench):
    image_size, operator_size, batch, queries, assignments = (32, 64), (16, 32), 1, 2, (2, 9, 4)
    runs, calls_per_graph = 1, 2

    def model(self, family):
        return stock_model({"detr": "detr", "deformable_detr": "deformable"}[family], shallow=True)

    def compile_stock(self, model):
        return torch.compile(model, backend="eager") if model.config.model_type == "detr" else model


def main(argv=None):
    with emulated_gpu():
        gpu.main(Toy(), argv)


if __name__ == "__main__":
    main()
