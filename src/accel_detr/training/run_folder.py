"""The output folder, which is in order whenever the process is killed.

A checkpoint counts only once it holds a marker, which is written after all else in it is on the disk. The best model
and `last/` are links to its files, and are published again on resuming, in case that was cut short. The model
from before the first step waits in `checkpoints/start` until the first checkpoint, and is the best until it is beaten.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from accel_detr.errors import InputError
from accel_detr.jobs.files import changed_setting, replacing, writing

_FORMAT = 2  # 1 has no start, no recipe and no average of the weights
_MARKER = "complete"
_MODEL_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.last = path, path / "checkpoints", path / "last"
        self.start = self.checkpoints / "start"
        self._description = path / "run.json"
        self._format = _FORMAT

    def latest(self) -> Path | None:
        whole = [marker.parent for marker in self.checkpoints.glob(f"checkpoint-*/{_MARKER}")]
        return max(whole, key=lambda folder: int(folder.name.partition("-")[2]), default=None)

    def check_free(self, resume: bool) -> Path | None:
        """The checkpoint to go on from, if any."""
        latest = self.latest()
        if latest and not resume:
            raise InputError(f"{self.path} holds a run. Pass --resume to go on with it, or choose another --output.")
        files = [file for file in self.path.glob("*") if not file.name.startswith(".")]
        is_empty_run = self._description.exists() and not (
            self.last.exists() or (self.path / _MODEL_FILES[-1]).exists()
        )
        if not latest and (self.path.is_file() or (files and not is_empty_run)):
            raise InputError(f"{self.path} is in use, and has no checkpoint to resume from. Choose another --output.")
        return latest

    def may_be_first_format(self) -> bool:
        return not changed_setting(self._description, {"format": 1})

    def begin(self, settings: dict[str, Any], latest: Path | None) -> None:
        self._format = 1 if latest and changed_setting(self._description, {"format": _FORMAT}) else _FORMAT
        settings = {"format": self._format, **settings}
        if latest and (change := changed_setting(self._description, settings)):
            raise InputError(f"{self.path} was begun with {change}. Resume with the same, or choose another --output.")
        with replacing(self._description) as scratch:
            scratch.write_text(json.dumps(settings, indent=2))
        self._keep_only(latest)

    def commit_start(self) -> None:
        _seal(self.start)

    def commit(self, step: int) -> None:
        checkpoint = self.checkpoints / f"checkpoint-{step}"
        _seal(checkpoint)
        self._keep_only(checkpoint)

    def best_step(self, scores: dict[int, float]) -> int | None:
        """Of the model in the output: 0 if no epoch beats the start, unless the run is too old to have kept that."""
        best, has_start = best_step(scores), self._format > 1
        return 0 if has_start and 0 in scores and (best is None or scores[best] <= scores[0]) else best

    def _keep_only(self, checkpoint: Path | None) -> None:
        if checkpoint:
            best = self.best_step(validation_scores(read_history(checkpoint)))
            _publish(checkpoint, self.last)
            if best == int(checkpoint.name.partition("-")[2]):
                _publish(checkpoint, self.path)
            elif best == 0 and (self.start / _MARKER).exists():
                _publish(self.start, self.path)
        for other in [*self.checkpoints.glob("checkpoint-*"), self.start]:
            if other != checkpoint:
                (other / _MARKER).unlink(missing_ok=True)
                shutil.rmtree(other, ignore_errors=True)


def _seal(checkpoint: Path) -> None:
    with writing(checkpoint):
        for file in checkpoint.iterdir():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        (checkpoint / _MARKER).touch()


def _publish(checkpoint: Path, target: Path) -> None:
    for name in _MODEL_FILES:
        with replacing(target / name) as scratch:
            try:
                os.link(checkpoint / name, scratch)
            except OSError:  # a file system without hard links
                shutil.copyfile(checkpoint / name, scratch)


def read_history(checkpoint: Path) -> list[dict[str, Any]]:
    return json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"]


def validation_scores(history: list[dict[str, Any]]) -> dict[int, float]:
    """Step -> AP. Step 0 is before any training."""
    return {entry["step"]: entry["eval_AP"] for entry in history if "eval_AP" in entry}


def best_step(scores: dict[int, float]) -> int | None:
    """Of those after the start; the latest among equals."""
    return max(filter(None, scores), key=lambda step: (scores[step], step), default=None)


def is_stale(scores: dict[int, float], patience: int | None) -> bool:
    """Whether none of the last `patience` validations beat all before it."""
    values = list(scores.values())
    return patience is not None and len(values) > patience and max(values[-patience:]) <= max(values[:-patience])
