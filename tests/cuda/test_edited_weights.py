"""Edits through `.data` are noticed on a device, where no call may wait for the weights."""

import pytest
import torch
import transformers

import accel_detr
from accel_detr.engine import fingerprint, samples
from tests.support.photos import SMALL, photo
from tests.support.tiny import stock_model


@pytest.fixture
def models(gpu, monkeypatch):
    monkeypatch.setattr(fingerprint, "HostSamples", lambda _: samples.HostSamples([]))  # the emulator's are on the host
    return stock_model("detr-native", shallow=True), stock_model("detr-native", shallow=True)


def average_by_hand(*models):
    for model in models:
        for parameter in model.parameters():
            parameter.data.mul_(0.9)


@pytest.mark.parametrize("graphs", [False, True])
@torch.no_grad()
def test_a_model_says_so_one_call_later_and_is_right_from_then_on(models, graphs):
    stock, ours = models[0], accel_detr.optimize(models[1], "cuda", graphs=graphs)
    pixels = torch.randn(1, 3, 64, 96)
    for _ in range(3):
        ours(pixels)
    average_by_hand(stock, ours)
    ours(pixels)
    with pytest.warns(UserWarning, match="before the previous call"):
        logits = ours(pixels).logits
    torch.testing.assert_close(logits.cpu(), stock(pixels).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
@torch.no_grad()
def test_an_ordinary_edit_gives_no_warning(models):
    ours, pixels = accel_detr.optimize(models[1], "cuda"), torch.randn(1, 3, 64, 96)
    results = []
    for _ in range(4):
        results.append(ours(pixels).logits)
        for parameter in ours.parameters():
            parameter.mul_(0.9)
    assert not torch.allclose(results[-1], results[-2])


def test_a_detector_is_right_at_once(models):
    processor = transformers.DetrImageProcessor(size=SMALL)
    plain = accel_detr.Detector(accel_detr.optimize(models[0], "reference"), processor, threshold=0, buckets=False)
    ours = accel_detr.Detector(
        accel_detr.optimize(models[1], "cuda"), processor, threshold=0, buckets=False, batch_size=1
    )
    ours([photo()] * 2)
    average_by_hand(*models)
    expected = accel_detr.Detector(accel_detr.optimize(plain.model, "reference"), processor, threshold=0)(photo())
    for result in ours([photo()] * 3):
        assert result.scores == pytest.approx(expected.scores, abs=1e-4)
