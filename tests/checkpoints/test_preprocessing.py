"""Each setting of each family's processor is followed, or named in a notice."""

import inspect

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from accel_detr import Detector, Notice
from accel_detr.checkpoints import preprocessing
from accel_detr.common.query_selection import QuerySelection
from tests.support import tiny
from tests.support.photos import photo

PROCESSORS = {
    "detr": "Detr",
    "conditional-native": "ConditionalDetr",
    "deformable": "DeformableDetr",
    "rt-detr": "RTDetr",
    "lw-detr": "DeformableDetr",
    "rf-detr": "RfDetr",
}
CANVAS = {"do_pad": True, "pad_size": {"height": 128, "width": 160}}
#: For a picture of 192x128. Every size divides by 32.
SETTINGS = [
    {},
    {"size": {"shortest_edge": 64, "longest_edge": 200}},
    {"size": {"shortest_edge": 128, "longest_edge": 96}},
    {"size": {"max_height": 64, "max_width": 128}},
    {"size": {"height": 160, "width": 224}},
    {"do_resize": False},
    *({"resample": resample} for resample in (0, 1, 3)),
    {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 70], "do_normalize": True},
    {"rescale_factor": 1 / 200, "do_normalize": False},
    {"do_normalize": True, "image_mean": 0.4, "image_std": 0.3},
    {"do_pad": False, "pad_size": CANVAS["pad_size"]},
    CANVAS,
    CANVAS | {"size": {"max_height": 100, "max_width": 100}},
    CANVAS | {"size": {"shortest_edge": 50, "longest_edge": 150}, "do_convert_annotations": True},
]


def processor_for(case, **settings):
    return getattr(transformers, f"{PROCESSORS[case]}ImageProcessor")(
        **{"size": {"height": 64, "width": 96}} | settings
    )


def sharp_picture():
    image = photo(192, 128)
    for left in range(0, 192, 7):
        image.paste((200, 200, 200), (left, 0, left + 1, 128))
    return Image.eval(image, lambda level: 40 + level * 2 // 3)  # so that no filter overshoots the range


def fed(detector, image):
    """The result, and the model's inputs."""
    calls = []
    with detector.model.register_forward_pre_hook(lambda _, __, inputs: calls.append(inputs), with_kwargs=True):
        return detector(image), calls[0]


@torch.no_grad()
@tiny.cases(*PROCESSORS)
@pytest.mark.filterwarnings("ignore:.*sizes are rounded to that")
def test_pixels_mask_and_boxes_are_the_processors(case):
    stock, optimized, image = (
        tiny.stock_model(case, shallow=True),
        tiny.stock_model(case, shallow=True),
        sharp_picture(),
    )
    for settings in SETTINGS:
        if case == "rf-detr" and (
            settings.get("resample") == 1 or "do_rescale" in settings
        ):  # which its processor refuses
            continue
        processor = processor_for(case, **settings)
        expected = processor(image, return_tensors="pt")
        detector = Detector(optimized, processor, threshold=0, clip=False)
        with QuerySelection() as selection:
            result, inputs = fed(detector, image)
        assert inputs["pixel_values"].shape == expected.pixel_values.shape, settings
        levels = (inputs["pixel_values"] - expected.pixel_values).abs() / max(detector.preprocessing.gain)
        assert levels.max() < 1.6, settings
        everywhere = torch.ones_like(levels[:, 0], dtype=torch.bool)
        mask = expected.get("pixel_mask", everywhere).bool()
        assert inputs.get("pixel_mask", everywhere).equal(mask), settings

        with QuerySelection(selection.picks):
            outputs = stock(**{**expected, "pixel_values": inputs["pixel_values"]})
        # Trained through this processor, a model has learnt boxes as fractions of the canvas.
        spanned = (128 * mask.shape[1] / mask[0, :, 0].sum().item(), 192 * mask.shape[2] / mask[0, 0].sum().item())
        (found,) = processor.post_process_object_detection(outputs, 0.0, [spanned])
        assert len(result) == len(found["boxes"]), settings
        assert torch.cdist(found["boxes"].double(), torch.from_numpy(result.boxes).double()).amin(0).max() < 0.05, (
            settings
        )


@tiny.cases(*PROCESSORS)
def test_no_setting_is_unknown_to_us(case):
    """A new version of transformers may add one."""
    kind = type(processor_for(case))
    names = getattr(getattr(kind, "valid_kwargs", None), "__annotations__", None) or inspect.signature(kind).parameters
    others = set(names) - {*preprocessing._FOLLOWED.split(), *preprocessing._IDLE.split(), "kwargs"}
    assert others <= {"crop_size", "do_center_crop", "image_seq_length"}


@pytest.mark.parametrize(
    ("case", "settings", "notice", "shape"),
    [
        ("detr", {"do_center_crop": True, "size_divisor": 64}, "do_center_crop=True, size_divisor=64", (64, 96)),
        (
            "rt-detr",
            {"size": {"height": 500, "width": 100}},
            "get 96x512 pixels and not the processor's 100x500",
            (512, 96),
        ),
        ("rt-detr", {"size": {"max_height": 100, "max_width": 100}}, "sizes are rounded", (64, 96)),
        ("rt-detr", {"do_pad": True, "pad_size": {"height": 100, "width": 100}}, "get 128x128", (128, 128)),
    ],
)
def test_what_is_not_followed_is_named(case, settings, notice, shape):
    with pytest.warns(Notice, match=notice):
        detector = Detector(tiny.stock_model(case, shallow=True), processor_for(case, **settings))
    assert fed(detector, sharp_picture())[1]["pixel_values"].shape[2:] == shape


def test_a_processor_of_the_users_is_named():
    with pytest.warns(Notice, match="Mine is not a processor that we know"):
        Detector(tiny.stock_model(), type("Mine", (transformers.DetrImageProcessor,), {})())


@pytest.mark.parametrize(
    ("settings", "size", "shape"),
    [
        ({"size": {"longest_edge": 96}}, None, (64, 96)),
        ({"size": {"longest_edge": 96}}, 144, (96, 144)),
        ({"size": {"shortest_edge": 96}}, None, (96, 144)),
        (CANVAS | {"do_resize": False}, None, (128, 160)),
        (CANVAS | {"size": {"max_height": 128, "max_width": 128}}, 64, (64, 80)),
    ],
)
def test_sizes_that_transformers_itself_refuses(settings, size, shape):
    detector = Detector(tiny.stock_model(shallow=True), processor_for("detr", **settings), size=size)
    assert fed(detector, sharp_picture())[1]["pixel_values"].shape[2:] == shape


@tiny.cases("lw-detr")
def test_lw_detr_runs_at_each_size_that_its_windows_allow(case):
    """It has 16 windows, which is 4 along a side."""
    backbone = tiny.vit_detector("lw_detr_vit", 16)["backbone_config"].to_dict() | {
        "num_windows": 16,
        "image_size": 128,
    }
    model = tiny.stock_model(case, shallow=True)
    model.config.backbone_config = type(model.config.backbone_config)(**backbone)
    for side in (384, 448, 576, 640):
        processor = processor_for(case, size={"height": side, "width": side})
        assert preprocessing.Preprocessing.of(processor, model.config).sizing.resized((9, 9)) == (side, side)


@tiny.cases("rt-detr", "deimv2")
def test_anchors_of_another_size_do_not_tie_the_model(case):
    results = []
    for tie in (None, [128, 128]):
        untied = tiny.stock_model(case)
        untied.config.anchor_image_size = tie
        model = type(untied)(untied.config)
        model.load_state_dict(untied.state_dict())
        results.append(Detector(model, processor_for("rt-detr"), threshold=0)(photo()).boxes)
    np.testing.assert_allclose(*results, atol=1e-3)
