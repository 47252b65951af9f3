import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from PIL import Image

import accel_detr
from tests.support.example import CATS, EXAMPLE, QUICK, detections
from tests.support.prompts import tokenizer
from tests.support.server import serving
from tests.support.tiny import stock_model


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(EXAMPLE, run_name="__main__")
        return stop.value.code, *capsys.readouterr()

    return run_example


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my model")
    stock_model("detr-native").save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained(folder)
    return ["--model_name_or_path", folder]


@pytest.mark.pretrained
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_cats(run, real_data, backend):
    code, output, _ = run(
        "--image_path", real_data / "cats/000000039769.png", "--print_result", "--backend", backend, *QUICK
    )
    assert code == 0
    assert f"Backend: {backend}" in output
    assert detections(output) == [
        (label, pytest.approx(score, abs=0.0011), pytest.approx(box, abs=0.03)) for label, score, box in CATS
    ]


@pytest.mark.pretrained
@pytest.mark.slow
def test_the_headline_command_in_a_new_process(tmp_path):
    flags = ["--model_name_or_path", "facebook/detr-resnet-50", "--use_hpu_graphs", "--bf16", "--print_result", *QUICK]
    environment = {**os.environ, "PT_HPU_LAZY_MODE": "0"}
    result = subprocess.run(
        [sys.executable, EXAMPLE, *flags], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert {label for label, *_ in detections(result.stdout)} == {"cup", "spoon", "dining table"}
    assert re.search(r"--use_hpu_graphs is (on|off).*--bf16 is (on|off)", result.stdout)


@pytest.mark.usefixtures("no_half_hardware")
def test_flags_and_statistics(run, tiny_model):
    code, output, errors = run(*tiny_model, "--use_hpu_graphs", "--bf16", "--backend", "cpu", "--n_iterations", 4)
    assert code == 0
    assert output.splitlines()[:2] == [
        "Backend: cpu on cpu, fp32, graphs.",
        "--use_hpu_graphs is on. --bf16 is off: this CPU has no bf16 hardware, so the model runs in fp32.",
    ]
    assert "accel_detr" not in errors
    assert not detections(output)
    total = float(re.search(r"Stats:\n-+\nTotal latency \(ms\): (\S+) \(for n_iterations=4\)", output)[1])
    assert float(re.search(r"Average latency \(ms\): (\S+) \(per iteration\)", output)[1]) == pytest.approx(total / 4)


@pytest.mark.usefixtures("half_hardware")
def test_a_url_bf16_the_threshold_and_the_picture(run, tiny_model, tmp_path):
    Image.new("RGB", (300, 200), "grey").save(tmp_path / "in.png")
    with serving(tmp_path) as url:
        flags = ["--detect_threshold", 0, "--print_result", "--bf16", "--save_image", tmp_path / "out.png"]
        code, output, _ = run(*tiny_model, "--image_path", f"{url}/in.png", *flags, *QUICK)
    assert code == 0
    assert "--bf16 is on." in output
    assert len(detections(output)) == 12
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.size == (300, 200)
        assert len(picture.getcolors(2**24)) > 2


def test_the_default_photo_is_local_unless_scikit_image_is_absent(monkeypatch):
    sample_photo = runpy.run_path(EXAMPLE)["sample_photo"]
    assert Path(sample_photo()).is_file()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert sample_photo() == "http://images.cocodataset.org/val2017/000000039769.jpg"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--image_path", "none.jpg"], "Image none.jpg does not exist"),
        (["--model_name_or_path", "./none"], "Model folder './none' does not exist"),
        (["--model_name_or_path", "none/"], "Model folder 'none/' does not exist"),
        (["--backend", "tpu"], "Unknown backend 'tpu'"),
        (["--save_image", "out.txt"], "End it in .jpg or .png"),
        (["--save_image", "none/out.jpg"], "does not exist"),
        (["--image_path", "in.png", "--save_image", "./in.png"], "would overwrite the input"),
    ],
)
def test_a_mistake_gives_one_line(run, tiny_model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("in.png")
    code, output, errors = run(*tiny_model, *arguments)
    assert (code, output) == (1, "")
    assert message in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize("script", sorted(Path(EXAMPLE).parent.glob("*.py")), ids=lambda path: path.name)
def test_examples_use_public_names_only(script):
    text = script.read_text()
    used = re.findall(r"accel_detr\.(\w+)", text) + re.findall(r"from accel_detr import (\w+)", text)
    assert used
    assert set(used) <= set(accel_detr.__all__)


def test_a_model_that_needs_text_is_refused(run, tmp_path):
    stock_model("grounding-dino").save_pretrained(tmp_path)
    transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessor(), tokenizer(tmp_path)
    ).save_pretrained(tmp_path)
    code, _, errors = run("--model_name_or_path", tmp_path)
    assert code == 1
    assert "from an image alone" in errors


@pytest.mark.exhaustive
def test_no_network_gives_one_line(tmp_path):
    with serving(tmp_path) as closed:
        pass
    environment = {**os.environ, "HF_ENDPOINT": closed, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    impatient = f"import runpy, time; time.sleep = lambda _: None; runpy.run_path({EXAMPLE!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", impatient], env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: Cannot load model facebook/detr-resnet-50")
    assert result.stderr.count("\n") == 1
