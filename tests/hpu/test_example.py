"""The example and the command line in a new process, where the mode is still open."""

import re

import pytest
import torch
import transformers
from PIL import Image

from tests.hpu.process import run_python
from tests.support import tiny
from tests.support.example import EXAMPLE, detections
from tests.support.photos import photo

PREFER_LAZY = (
    "from accel_detr.hpu.mode import prefer_lazy; import os; {}print(prefer_lazy(), os.getenv('PT_HPU_LAZY_MODE'))"
)


@pytest.mark.parametrize(
    ("mode", "fork", "before", "expected"),
    [
        (None, True, "", "True 1"),
        ("0", True, "", "False 0"),
        (None, False, "", "False None"),
        (None, True, "import sys; sys.modules['torch'] = sys; ", "False None"),
    ],
)
def test_lazy_is_chosen_only_where_that_is_open_and_possible(tmp_path, mode, fork, before, expected):
    assert run_python(tmp_path, ["-c", PREFER_LAZY.format(before)], mode=mode, torch_fork=fork).strip() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "release", "mode", "says"),
    [
        ("resnet101", "1.22", None, r"fp32, graphs\.\n--use_hpu_graphs is on\."),
        (
            "test_resnet",
            "1.19",
            "0",
            r"compiled\.\n--use_hpu_graphs is off: .*eager mode.*torch.compile is used instead\.\n",
        ),
    ],
)
def test_the_example_gives_stocks_detections(tmp_path, backbone, release, mode, says):
    settings = tiny.transformer(**tiny.timm_backbone(backbone), encoder_layers=1, decoder_layers=1)
    model = tiny.random_model(tiny.family_config("detr", **settings))
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    image = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).convert("RGB")
    image.save(tmp_path / "photo.png")
    with torch.no_grad():
        (expected,) = processor.post_process_object_detection(
            model(**processor(image, return_tensors="pt")), 0, [(64, 96)]
        )

    flags = ["--use_hpu_graphs", "--print_result", "--detect_threshold", 0, "--n_iterations", 1]
    paths = ["--model_name_or_path", tmp_path / "model", "--image_path", tmp_path / "photo.png"]
    output = run_python(tmp_path, [EXAMPLE, *flags, *paths], release, mode)
    assert re.match(f"Backend: hpu .*{says}", output), output
    torch.testing.assert_close(
        torch.tensor([box for *_, box in detections(output)]), expected["boxes"], atol=0.03, rtol=0
    )


DETECT = """
import sys
import accel_detr
from accel_detr.cli import detector_options, main

load, loaded = detector_options.load, []
detector_options.load = lambda *args, **kwargs: loaded.append(load(*args, **kwargs)) or loaded[0]
assert main.main(sys.argv[1:]) == 0
report = accel_detr.explain(loaded[0].model)
print(report.backend, report.mode, report.replays)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fork", "flags", "expected"),
    [
        (True, [], "hpu graphs 2"),
        pytest.param(True, ["--compile"], "hpu compiled 0", marks=pytest.mark.exhaustive),
        (False, [], "hpu compiled 0"),
    ],
)
def test_detect_takes_the_fast_way_by_default(tmp_path, checkpoint, fork, flags, expected):
    for seed in range(3):
        photo(96, 64, seed=seed).save(tmp_path / f"{seed}.png")
    arguments = ["detect", tmp_path / "*.png", "--model", checkpoint, "--batch-size", 1, *flags]
    assert run_python(tmp_path, ["-c", DETECT, *arguments], torch_fork=fork).splitlines()[-1] == expected
