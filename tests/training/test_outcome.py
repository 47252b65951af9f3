"""Which model a run keeps, when it stops, and what it says."""

import random
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import accel_detr
from accel_detr.training import run_folder
from tests.support.shapes import copy_of_the_weights, distance, save_model, script_validation, weights, write_dataset


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    return save_model(root / "model"), write_dataset(root / "data", train=4)


@pytest.fixture
def train(cli, inputs, tmp_path):
    return lambda *flags: cli("train", "--model", inputs[0], "--data", inputs[1], "-o", tmp_path, *flags)[:2]


@pytest.mark.parametrize(
    ("scores", "best", "message"),
    [
        ((0.3, 0.1, 0.5, 0.2), 2, "Validation AP went from 0.3000 to 0.5000 (epoch 2). That model is in"),
        ((0.9, 0.1, 0.5, 0.2), 0, "did not improve the model: validation AP was 0.9000 before, and at best 0.5000"),
        ((0.5, 0.1, 0.5, 0.5), 0, "holds the model from before training"),
    ],
)
def test_the_output_is_the_best_epoch_or_else_the_start(train, tmp_path, monkeypatch, scores, best, message):
    seen = script_validation(monkeypatch, *scores, observe=copy_of_the_weights)
    code, output = train("--epochs", 3, "--batch-size", 2, "--save-every", 1)
    assert (code, message in output) == (0, True)
    assert distance(weights(tmp_path), seen[best]) == distance(weights(tmp_path / "last"), seen[3]) == 0
    assert distance(seen[best], seen[3]) > 0
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["checkpoint-6"]


def test_patience_stops_a_run_and_more_of_it_lets_the_run_go_on(train, tmp_path, monkeypatch):
    seen = script_validation(monkeypatch, 0.1, 0.05, 0.3, 0.2, 0.3, 0.4, 0.1)
    stopped = train("--epochs", 6, "--patience", 2)
    assert stopped[1].startswith("Stopped after epoch 4, since AP no longer rose.")
    assert train("--epochs", 6, "--patience", 2, "--resume") == stopped
    assert len(seen) == 5
    assert train("--epochs", 6, "--patience", 3, "--resume")[1].startswith("Validation AP went from 0.1000 to 0.4000")
    assert len(seen) == 7


def test_patience_that_ends_with_the_last_epoch_stops_nothing(inputs, tmp_path, monkeypatch):
    script_validation(monkeypatch, 0.5, 0.1, 0.2)
    result = accel_detr.train(*inputs, tmp_path, epochs=2, patience=2, progress=False)
    assert (result.best_epoch, result.stopped_early) == (0, False)
    with pytest.raises(ValueError, match="patience must be a whole number of 1 or more, not 0"):
        accel_detr.train(*inputs, tmp_path, patience=0)


def test_patience_counts_as_a_counter_would():
    draw = random.Random(0)
    for _ in range(200):
        patience, scores, waited = draw.randint(1, 4), {0: draw.randint(0, 5)}, 0
        while not run_folder.is_stale(scores, patience):
            assert waited < patience
            score = draw.randint(0, 5)
            waited = 0 if score > max(scores.values()) else waited + 1
            scores[len(scores)] = score
        assert waited == patience


def test_the_saved_model_is_the_average_that_torch_computes(tmp_path, inputs, monkeypatch):
    """RT-DETR has batch norms that learn, whose statistics belong to the average."""
    source, tracked = save_model(tmp_path / "model", "rt-detr"), {}

    def mix(average, current, count):
        return average.lerp(current, 9 / (int(count) + 9))

    def track(detector):
        if not tracked:
            tracked["model"] = detector.model
            tracked["average"] = torch.optim.swa_utils.AveragedModel(
                detector.model, avg_fn=lambda a, b, n: mix(a, b, n) if a.is_floating_point() else b, use_buffers=True
            )
            tracked["average"].update_parameters(detector.model)

    script_validation(monkeypatch, 0.1, 0.2, observe=track)
    hook = register_optimizer_step_post_hook(lambda *_: tracked["average"].update_parameters(tracked["model"]))
    with hook:
        accel_detr.train(source, inputs[1], tmp_path / "out", epochs=1, batch_size=1, lr=1e-2, progress=False)
    saved, unaveraged = weights(tmp_path / "out"), tracked["model"].state_dict()
    assert distance(saved, tracked["average"].module.state_dict()) < 1e-3 * distance(saved, unaveraged)


@pytest.mark.parametrize("name", ["recipe.json", "unaveraged.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["missing", "cut"])
def test_a_damaged_checkpoint_is_named(cli, inputs, train, tmp_path, name, damage):
    train("--epochs", 1)
    damage(tmp_path / "checkpoints/checkpoint-1" / name)
    code, _, message = cli(
        "train", "--model", inputs[0], "--data", inputs[1], "-o", tmp_path, "--epochs", 1, "--resume"
    )
    assert (code, f"checkpoint-1/{name}" in message) == (1, True)
