"""Faults to plant in the kernels, to show that the checks can fail. Each is (source, old, new).

`python -m tests.cuda.planted_bugs NAME` runs one of those that only a sanitizer sees.
"""

import sys

import torch

from accel_detr.cuda import assignment, deformable, driver, layers, products
from tests.cuda.emulator import build, runtime

ATTENTION, SOLVER, LAYERS = "deformable_attention.cu", "linear_assignment.cu", "layers.cu"
PRODUCTS, WINDOWS = "products.cu", "windows.cu"
WRONG_RESULTS = {
    "half a pixel off": (ATTENTION, "xy.x * width - 0.5f", "xy.x * width"),
    "leaves before a shuffle": (
        ATTENTION,
        "  const int team = LANES * p.slices;",
        "  if (threadIdx.x == 3) return; const int team = LANES * p.slices;",
    ),
    "padding is sampled": (ATTENTION, "if (p.visible) {", "if (false) {"),
    "no softmax": (ATTENTION, "largest) / total);", "largest));"),
    "gates swapped": (LAYERS, "x[i] *= sigmoid(for_x[i])", "x[i] *= sigmoid(for_residual[i])"),
    "no epsilon": (LAYERS, " + p.eps", ""),
    "a stage is read early": (PRODUCTS, "<STAGES - 2>", "<STAGES - 1>"),
    "one column of weights": (WINDOWS, "down * SIDE + right", "down * SIDE"),
    "stale prices": (SOLVER, "s.column_price[column] -= slack;", ""),
}
SILENT = {
    "overflow": (ATTENTION, "if (!place.active || point >= p.points) return {};", "if (point >= p.points) return {};"),
    "spare-rows": (LAYERS, "if (row >= p.rows) return;", ""),
    "no-barrier": (SOLVER, "  __syncthreads();\n  if (threadIdx.x == 0) {", "  if (threadIdx.x == 0) {"),
    "early-sums": (PRODUCTS, "__syncthreads();  // the sums take the stages' place", ""),
    "no-atomic": (
        ATTENTION,
        "add_scaled(p.sums + place.slot(p, sample.pixel(corner)) * p.channels + channel, upstream,"
        " sample.share(corner))",
        "p.sums[place.slot(p, sample.pixel(corner)) * p.channels + channel] += upstream[0] * sample.share(corner)",
    ),
}

if __name__ == "__main__":
    source, *bug = SILENT[sys.argv[1]]
    kernels = assignment.kernel_for(torch.float32), deformable.kernel_for(torch.float32, 32), layers.kernel_for(256)
    kernels += (products.program_for(products.Kind(*[torch.float16] * 2), products.TILES[0]).kernel,)
    (kernel,) = (kernel for kernel in kernels if kernel.variant.source == source)
    with runtime.emulated_gpu() as device:
        image = build.image_for(kernel.variant, 90, bug)
        kernel.is_right(driver.Module(image, 0, kernel.entry_points, kernel.shared_bytes), device)
