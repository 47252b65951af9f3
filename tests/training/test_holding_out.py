"""Validation does not flatter."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from accel_detr.labels.formats import training_splits
from accel_detr.training.data_check import check_data
from tests.support.labels import write
from tests.support.photos import photo


def save(root, pictures):
    write(root / "classes.txt", "cat")
    for name, picture in pictures.items():
        write(root / f"{name}.txt", "0 0.5 0.5 0.5 0.5")
        picture.save(root / f"{name}.png")


def checked(*roots):
    return check_data([training_splits(root) for root in roots], None, 10)


def names_in(dataset):
    return {Path(image.path).stem for image in dataset.images}


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32), dtype=np.uint8))


def drifting(count, seed=0):
    scene = photo(200, 64, seed)
    return [scene.crop((step, 0, step + 150, 64)) for step in range(count)]


def test_adding_photos_moves_none(tmp_path):
    before = None
    for count in (60, 61, 90, 300):
        save(tmp_path, {f"img_{number:06}": noise(number) for number in range(count)})
        data = checked(tmp_path)
        assert before is None or (names_in(before.train) <= names_in(data.train))
        assert before is None or (names_in(before.validation) <= names_in(data.validation))
        before = data
    assert (15 < len(data.validation.images) < 45, len(data.train.images) + len(data.validation.images)) == (True, 300)


def test_no_photo_that_a_small_set_trained_on_is_held_out_later(tmp_path):
    trained_on = set()
    for count in range(2, 25):
        save(tmp_path, {f"img_{number}": noise(number) for number in range(count)})
        data = checked(tmp_path)
        assert data.validation.images
        assert not trained_on & names_in(data.validation)
        trained_on |= names_in(data.train)


@pytest.mark.parametrize("name", ["clip_{:06}", "{}", "clip_mp4-{}_jpg.rf.0a1b"])
def test_a_videos_last_frames_are_held_out(tmp_path, name):
    save(tmp_path, {name.format(3 * number): frame for number, frame in enumerate(drifting(30))})
    data = checked(tmp_path)
    assert names_in(data.validation) == {name.format(3 * number) for number in (27, 28, 29)}
    assert "30 images look like the frames of 1 videos" in data.summary[-1]


def test_frames_are_known_by_their_names_however_much_they_differ(tmp_path):
    save(tmp_path, {f"{clip}_frame_{number:06}": noise([number, ord(clip)]) for clip in "ab" for number in range(20)})
    assert names_in(checked(tmp_path).validation) == {
        f"{clip}_frame_0000{number}" for clip in "ab" for number in (18, 19)
    }


@pytest.mark.parametrize("name", ["{code}-frame_{number:04}", "frame_{number:04}_cam1", "a_mp4-{number}_jpg.rf.{code}"])
def test_frames_are_known_behind_what_tools_add_and_their_copies_stay_together(tmp_path, name):
    draw = np.random.default_rng(0)
    numbers = {name.format(number=number, code=draw.bytes(4).hex()): number for number in list(range(14)) * 3}
    save(tmp_path, {stem: noise(seed) for seed, stem in enumerate(numbers)})
    assert names_in(checked(tmp_path).validation) == {stem for stem, number in numbers.items() if number == 13}


def test_a_burst_stays_on_one_side(tmp_path):
    save(tmp_path, {f"{chr(97 + seed)}_{n}": frame for seed in range(26) for n, frame in enumerate(drifting(3, seed))})
    data = checked(tmp_path)
    assert data.validation.images
    assert not {name[0] for name in names_in(data.validation)} & {name[0] for name in names_in(data.train)}


def test_copies_of_training_pictures_are_not_scored_and_others_take_their_place(tmp_path):
    save(tmp_path / "train", {name: noise(ord(name)) for name in "abcd"})
    save(tmp_path / "val", {"x": noise(ord("a")).convert("RGB"), "y": noise(0)})
    (tmp_path / "train/classes.txt").rename(tmp_path / "classes.txt")
    data = checked(tmp_path)
    assert (names_in(data.validation), "x.png, are trained on too: not scored" in data.findings[0]) == ({"y"}, True)
    (tmp_path / "val/y.png").unlink()
    assert names_in(checked(tmp_path).validation) < set("abcd")
    (tmp_path / "val/x.png").unlink()
    write(tmp_path / "data.yaml", "names: [cat]\ntrain: train\nval: val")
    assert "val is empty" in checked(tmp_path).findings[-1]


def test_joined_sets_have_all_classes_and_each_is_validated(tmp_path):
    save(tmp_path / "a", {name: noise(ord(name)) for name in "abcd"})
    save(tmp_path / "b", {name: noise(ord(name)) for name in "wxyz"})
    write(tmp_path / "b/classes.txt", "dog")
    shutil.copytree(tmp_path / "b", tmp_path / "copy")
    data = checked(tmp_path / "a", tmp_path / "b", tmp_path / "copy")
    assert data.train.classes == data.validation.classes == ["cat", "dog"]
    assert (set(data.validation.box_counts()), names_in(data.train) & names_in(data.validation)) == ({0, 1}, set())
    assert "lacks 1 classes, such as 'dog': in its images they are background" in data.findings[0]
