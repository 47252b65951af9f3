"""Models by their hub names, against a hub that the test starts."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from accel_detr import Detector
from accel_detr.checkpoints.loading import load_model
from accel_detr.errors import InputError
from tests.support import tiny
from tests.support.checks import assert_same_outputs
from tests.support.hub import mock_hub
from tests.support.photos import SMALL, records, save_photos
from tests.support.shapes import save_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock_hub(tmp_path / "cache", monkeypatch) as running:
        yield running


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [save_model(tmp_path_factory.mktemp("model"), names=(name, "b")) for name in ("first", "second")]


def first_class(name, **options):
    return Detector.from_pretrained(name, **options).names()[0]


def test_a_model_is_fetched_once_and_then_the_hub_is_not_asked(hub, versions):
    hub.publish("o/a", versions[0])
    model = load_model("o/a")
    hub.publish("o/a", versions[1])
    hub.requests.clear()
    assert (first_class("o/a"), model.name_or_path, hub.requests) == ("first", "o/a", [])


@pytest.mark.parametrize("lacking", ["config.json", "model.safetensors", "preprocessor_config.json"])
def test_a_download_that_was_cut_off_is_taken_up_again(hub, versions, tmp_path, lacking):
    hub.publish("o/a", versions[0])
    load_model("o/a")
    next(tmp_path.glob(f"cache/*/snapshots/*/{lacking}")).unlink()
    assert first_class("o/a") == "first"


def test_revisions_and_subfolders(hub, versions, tmp_path):
    old = hub.publish("o/a", versions[0])
    shutil.copytree(versions[1], tmp_path / "repository/runs/500")
    hub.publish("o/a", tmp_path / "repository", "refs/pr/1")
    hub.publish("o/a", versions[1])
    assert [first_class("o/a"), first_class("o/a", revision=old), first_class(f"o/a@{old}")] == [
        "second",
        "first",
        "first",
    ]
    assert (
        first_class("o/a", revision="refs/pr/1", subfolder="runs/500")
        == first_class("o/a/runs/500@refs/pr/1")
        == "second"
    )
    assert first_class("repository", subfolder="runs/500") == "second"
    for options, cause in (({"revision": "v9"}, "no revision v9"), ({"subfolder": "runs"}, "--subfolder")):
        with pytest.raises(InputError, match=cause):
            first_class("o/a", **options)
    with pytest.raises(InputError, match="has no revisions"):
        first_class("repository", revision=old)


def test_resuming_does_not_mix_two_versions(hub, versions, cli, tmp_path):
    photos, old = save_photos(tmp_path / "photos", 2), hub.publish("o/a", versions[0])
    flags = ["--model", "o/a", "-o", "out.jsonl", "--resume", "--threshold", 0]
    assert cli("detect", photos[0], *flags)[0] == 0
    hub.publish("o/a", versions[1])
    for file in versions[1].iterdir():
        huggingface_hub.hf_hub_download("o/a", file.name)
    code, _, log = cli("detect", *photos, *flags)
    assert (code, f"begun with the model's version {old}" in log, len(records("out.jsonl"))) == (1, True, 1)
    assert cli("detect", *photos, *flags, "--revision", old)[0] == 0
    assert "second" not in str(records("out.jsonl"))


def test_weights_never_come_from_a_pull_request(hub, versions, tmp_path):
    pickled = shutil.copytree(versions[0], tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    commit = hub.publish("o/a", pickled)
    hub.publish("o/a", versions[1], "refs/pr/1")
    with pytest.raises(InputError, match="--allow-pickle"):
        load_model("o/a")
    assert not list(tmp_path.glob("cache/**/*.bin"))
    assert_same_outputs(load_model(versions[0]), load_model("o/a", allow_pickle=True))
    assert all(path.startswith(("/o/a/resolve/main/", f"/o/a/resolve/{commit}/")) for path, _ in hub.requests)


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [("o/a", None, "HTTP 403"), ("o/a", "GatedRepo", "gated"), ("o/b", None, "no such model")],
)
def test_a_refusal_is_named_and_no_pickle_is_advised(hub, versions, name, code, cause):
    hub.publish("o/a", versions[0])
    hub.refusals["model.safetensors"] = code
    with pytest.raises(InputError, match=cause) as error:
        load_model(name)
    assert ("hf auth login" in str(error.value), "pickle" in str(error.value)) == (True, False)


def test_without_the_hub_the_last_whole_version_is_used(hub, versions):
    old = hub.publish("o/a", versions[0])
    load_model(f"o/a@{old}")
    hub.publish("o/a", versions[1])
    huggingface_hub.hf_hub_download("o/a", "config.json")
    hub.is_down = True
    with pytest.warns(UserWarning, match=f"as cached at {old}"):
        assert first_class("o/a") == "first"
    with pytest.raises(InputError, match="connection to the Hugging Face hub") as error:
        load_model("o/a@main")
    assert "pickle" not in str(error.value)


def test_weights_in_shards_count_as_cached(hub, versions, tmp_path):
    load_model(versions[0]).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    transformers.DetrImageProcessor(size=SMALL).save_pretrained(tmp_path / "shards")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    hub.publish("o/a", tmp_path / "shards")
    load_model("o/a")
    hub.requests.clear()
    assert_same_outputs(load_model(versions[0]), load_model("o/a"))
    assert hub.requests == []


def test_a_timm_backbone_as_transformers_4_saves_it_needs_no_hub(hub, tmp_path):
    stock = tiny.stock_model("detr")
    stock.save_pretrained(tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    if backbone := config.pop("backbone_config", None):
        config |= {"backbone": backbone["backbone"], "use_timm_backbone": True}
        config["backbone_kwargs"] = {"in_chans": 3, "out_indices": backbone["out_indices"]}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    assert_same_outputs(stock, load_model(tmp_path / "model"))
    assert hub.requests == []


@pytest.mark.parametrize("classes", [2, 7])
def test_an_adapter_is_merged_into_its_model(hub, versions, tmp_path, classes):
    hub.publish("o/a", versions[0])
    stock = transformers.DetrForObjectDetection.from_pretrained(
        versions[0], num_labels=classes, ignore_mismatched_sizes=True
    )
    stock.name_or_path = "o/a"
    settings = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["class_labels_classifier"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(stock, settings).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    if classes != 2:
        with pytest.raises(InputError, match="save its model's config beside it"):
            load_model(tmp_path / "adapter")
        stock.config.save_pretrained(tmp_path / "adapter")
    hub.publish("o/adapter", tmp_path / "adapter")
    pixels = torch.randn(1, 3, 64, 96)
    for name in (tmp_path / "adapter", "o/adapter"):
        with torch.no_grad():
            logits = Detector.from_pretrained(name).model(pixel_values=pixels).logits
            torch.testing.assert_close(logits, adapted(pixel_values=pixels).logits, atol=1e-3, rtol=1e-3)


def test_an_adapter_with_classes_of_its_own_and_no_head_is_refused(versions, tmp_path):
    stock = transformers.DetrForObjectDetection.from_pretrained(versions[0], num_labels=7, ignore_mismatched_sizes=True)
    peft.get_peft_model(stock, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(
        tmp_path, save_embedding_layers=False
    )
    stock.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"class_labels_classifier\.weight another shape"):
        load_model(tmp_path)


def test_without_the_hub_a_cached_pull_request_does_not_stand_in_for_main(hub, versions):
    hub.publish("o/a", versions[0])
    hub.publish("o/a", versions[1], ref="refs/pr/1")
    assert first_class("o/a", revision="refs/pr/1") == "second"
    hub.is_down = True
    with pytest.raises(InputError, match="not in the cache"):
        load_model("o/a")
