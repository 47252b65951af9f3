"""`train`: from a checkpoint and labels to a fine-tuned checkpoint."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from accel_detr import registry
from accel_detr.api import optimize
from accel_detr.checkpoints import loading
from accel_detr.checkpoints.class_head import replace_classes
from accel_detr.checkpoints.names import full_name
from accel_detr.checkpoints.preprocessing import Preprocessing
from accel_detr.checkpoints.trainable import choose_parameters, switch_dropout_off
from accel_detr.common.text import printable
from accel_detr.detection.detector import Detector
from accel_detr.errors import InputError
from accel_detr.evaluation.job import evaluate
from accel_detr.evaluation.report.page import write_report
from accel_detr.labels.builder import Part
from accel_detr.labels.dataset import Reading
from accel_detr.labels.formats import paths_of, training_splits, with_images
from accel_detr.media.images import load_image
from accel_detr.runs.distributed import Ranks
from accel_detr.runs.files import exclusive, replacing
from accel_detr.training import callbacks, run_folder
from accel_detr.training.collator import Collator
from accel_detr.training.data_check import check_data
from accel_detr.training.dataset import Samples
from accel_detr.training.ema import WeightAverage, running_statistics
from accel_detr.training.initial_model import class_sources, load_start, prompt_for, rows_by_name, takes_prompts
from accel_detr.training.recipe import NEW_CLASSES_LR, Recipe
from accel_detr.training.resume import describe_origin, reconciled
from accel_detr.training.sampler import Schedule
from accel_detr.training.settings import Settings
from accel_detr.training.trainer import kit_of, make_arguments, make_optimizer, make_trainer

Location = str | os.PathLike[str]
_LONGEST_WARM_UP = 500
_FINDINGS_SHOWN = 10
_GENTLE_RATE = (
    "The model knows every class, so it learns at the gentle rate of {:g}. "
    f"For pictures unlike those that it knows, pass --lr {NEW_CLASSES_LR:g}."
)


@dataclass(frozen=True)
class TrainingResult:
    #: Holds the best model.
    output: Path
    #: 0 if no epoch beat the start, which is then the model in `output`.
    best_epoch: int
    #: Validation AP before training, then after each epoch.
    ap_by_epoch: list[float]
    #: Whether `patience` ended the run before its last epoch.
    stopped_early: bool = False


def train(
    model: Location,
    data: Location | Sequence[Location] | None = None,
    output: Location = "runs/train",
    *,
    annotations: Location | None = None,
    images: Location | None = None,
    val_annotations: Location | None = None,
    val_images: Location | None = None,
    classes: Sequence[str] | Mapping[str, str] | None = None,
    resume: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    **options: Any,
) -> TrainingResult:
    """Fine-tune a hub model or folder. `options` are the fields of `training.settings.Settings`.

    Give either `data` (a folder, data.yaml or hub id, or several) or `annotations` (a COCO file). `classes` picks some
    classes by name; as a mapping, it also renames them.
    """
    settings, folder = Settings(**options), run_folder.RunFolder(Path(output).expanduser())
    model = full_name(model, revision, subfolder)
    classes = [classes] if isinstance(classes, str) else classes
    renames = classes if classes is None or isinstance(classes, Mapping) else {name: name for name in classes}
    backend = registry.select(settings.backend, torch.device("cpu")).backend
    kit = kit_of(backend)
    arguments = make_arguments(kit, settings, folder.checkpoints, backend.device_for(torch.device("cpu")))
    ranks = Ranks()
    run_format = ranks.from_first(lambda: folder.format_of(folder.latest() if resume else None))
    is_older = run_format < run_folder.FORMAT
    reading = Reading(settings.crowds, settings.box_format, settings.format, settings.boxes_on, as_released=is_older)
    splits = _splits(data, reading, annotations, images, val_annotations, val_images)
    fast_decode = settings.fast_decode or is_older

    def say(*lines: str) -> None:
        if settings.progress and ranks.is_first:
            print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        ranks.from_first(lambda: folder.check_free(resume))  # before the lock makes the folder
        ranks.from_first(lambda: stack.enter_context(exclusive(folder.path / "run", shown_as=folder.path)))
        latest = ranks.from_first(folder.latest)
        stack.enter_context(loading.without_progress_bars() if not settings.progress else contextlib.nullcontext())
        detector, processor, changes = load_start(latest or model, settings, resumed=bool(latest))
        checked = ranks.from_first(
            lambda: check_data(splits, renames, detector.config.num_queries, settings.seed if is_older else None)
        )
        prompt = prompt_for(detector, processor, checked.train.classes) if takes_prompts(detector) else None
        known = rows_by_name(detector, checked.train.classes, renames) if prompt is None else [None]
        recipe = ranks.from_first(lambda: Recipe.read(latest, run_format == 1) if latest else Recipe.for_classes(known))
        if "lr" not in options:
            settings = replace(settings, lr=recipe.default_lr)
            arguments.learning_rate = settings.lr
        step_size = settings.batch_size * settings.accumulate * ranks.count

        def begin() -> None:
            origin = describe_origin(model, checked)
            if latest:
                has_same_classes = checked.train.classes == list(detector.config.id2label.values())
                origin = reconciled(origin, folder.description() or {}, has_same_classes and checked.has_corrections)
            folder.begin(origin | {"images in a step": step_size} | settings.of_the_result(), latest)

        ranks.from_first(begin)
        say(*checked.summary, *ranks.from_first(lambda: _report(checked.findings, folder.path / "label_report.txt")))
        if ranks.is_first:
            for change in changes:
                warnings.warn(change, stacklevel=2)

        optimize(detector, settings.backend, settings.precision, settings.graphs)
        if not latest and prompt is None:
            sources, summary = ranks.from_first(lambda: class_sources(detector, processor, checked.train, known))
            torch.manual_seed(settings.seed)
            new = [index for index, row in enumerate(known) if row is None]
            replace_classes(detector, checked.train.classes, sources, new)
            say(summary)
            if not new and "lr" not in options:
                say(_GENTLE_RATE.format(settings.lr))
        optimizer, average = _set_up_learning(detector, settings, recipe, latest)

        preprocessing = Preprocessing.of(processor, detector.config).with_decoding(is_fast=fast_decode)
        cropped_epochs = settings.epochs - recipe.uncropped_epochs
        schedule = Schedule(checked.train, preprocessing.sizing, step_size, settings.seed, cropped_epochs)
        say(_describe(schedule, latest))
        if "warmup_steps" not in settings.trainer_arguments:
            arguments.warmup_steps = min(_LONGEST_WARM_UP, schedule.steps_per_epoch * settings.epochs // 10)
        arguments.eval_on_start = not latest

        def validate() -> dict[str, float]:
            _share_statistics(detector, ranks)
            result = evaluate(
                Detector(detector, processor, fast_decode=fast_decode),
                checked.validation,
                max_detections=settings.max_detections,
                keep_detections=True,
            )
            step = trainer.state.global_step
            scores = run_folder.validation_scores(trainer.state.log_history) | {step: result.metrics["AP"] or 0}
            if result.detections and folder.best_step(scores) == step:
                when = f"after epoch {step // schedule.steps_per_epoch}" if step else "before training"
                write_report(result, folder.path, f"{folder.path.name}, {when}")
            return {f"eval_{name}": value for name, value in result.metrics.items() if value is not None}

        def detects() -> bool:
            with average.applied() if average else contextlib.nullcontext():
                return not Detector(detector, processor)(
                    load_image(checked.validation.images[0].path), errors="record"
                ).error

        progress = callbacks.Progress(schedule.steps_per_epoch)
        stack.callback(progress.close)
        trainer = make_trainer(
            kit,
            schedule,
            validate,
            recipe,
            average,
            model=detector,
            args=arguments,
            train_dataset=Samples(checked.train, preprocessing, settings.augment),
            data_collator=Collator(detector, buckets=schedule.label_buckets, prompt=prompt),
            processing_class=processor,
            optimizers=(optimizer, None),
            callbacks=[
                callbacks.Randomness(schedule, settings.seed),
                *([callbacks.Averaging(average)] if average else []),
                callbacks.Patience(settings.patience),
                callbacks.Checkpoints(folder, schedule.steps_per_epoch, settings.save_every, detects),
                *[progress] * (settings.progress and ranks.is_first),
            ],
        )
        with warnings.catch_warnings(), loading.without_progress_bars(), _errors_of_workers():
            warnings.filterwarnings("ignore", "accel_detr: an image has more boxes")  # the report has named them
            if not latest:
                trainer.save_start(folder.start)
                ranks.from_first(folder.commit_start)
            scores = run_folder.validation_scores(run_folder.read_history(latest) if latest else [])
            if not run_folder.is_stale(scores, settings.patience):
                trainer.train(resume_from_checkpoint=latest and str(latest))
                scores = run_folder.validation_scores(trainer.state.log_history)
        best_epoch = list(scores).index(ranks.from_first(lambda: folder.best_step(scores)) or 0)
        stopped_early = run_folder.is_stale(scores, settings.patience) and len(scores) <= settings.epochs
        return TrainingResult(folder.path, best_epoch, [*scores.values()], stopped_early)


def _set_up_learning(
    model: Any, settings: Settings, recipe: Recipe, latest: Path | None
) -> tuple[torch.optim.Optimizer, WeightAverage | None]:
    if recipe.chooses_parameters:
        choose_parameters(model)
    if not (recipe.keeps_dropout or settings.keep_dropout):
        switch_dropout_off(model)
    optimizer = make_optimizer(model, settings, recipe.head_lr)  # first, since it may freeze the backbone
    average = WeightAverage(model) if recipe.averages_weights else None
    if average and latest:
        average.load_unaveraged(latest)
    return optimizer, average


@contextlib.contextmanager
def _errors_of_workers() -> Iterator[None]:
    """Re-raise a loader worker's `InputError` without the traceback that torch puts into its message."""
    try:
        yield
    except InputError as error:
        _, found, message = str(error).rpartition(f"{InputError.__module__}.{InputError.__name__}: ")
        if not found:
            raise
        raise InputError(message.strip()) from None


def _share_statistics(model: Any, ranks: Ranks) -> None:
    """Copy the first process's batch norm statistics to all others.

    Each process has its own, and the first one's are saved, so all validate with those.
    """
    if ranks.count > 1:
        statistics = list(running_statistics(model).values())
        for own, first in zip(statistics, ranks.from_first(lambda: [part.cpu() for part in statistics]), strict=True):
            own.copy_(first)


def _splits(
    data: Location | Sequence[Location] | None, reading: Reading, *explicit: Location | None
) -> list[tuple[Part, Part | None]]:
    """Return each data set's splits for training and for validation."""
    annotations, images, val_annotations, val_images = (Path(path).expanduser() if path else None for path in explicit)
    if (data is None) == (annotations is None):
        raise InputError("Give either --data, a data set's folder, or --annotations, a COCO file.")
    sets = [training_splits(path, reading) for path in paths_of(annotations or data or [])]
    if len(sets) > 1 and (images or val_annotations or val_images):
        raise InputError("--images, --val-annotations and --val-images are for one data set. Leave them out.")
    training, validation = sets[0]
    training = with_images(training, images)
    if val_annotations:
        validation, _ = training_splits(val_annotations, replace(reading, format=None, box_format=None))
        if validation.with_images:
            # --images is where the user says that pictures are, and so comes before a layout's guesses.
            own = validation.folders
            validation = validation.with_images([own[0], *filter(None, [images]), *own[1:], *training.folders])
    if val_images and not validation:
        raise InputError(
            "--val-images names the folder of --val-annotations, which is not given. Give both or neither."
        )
    return [(training, validation and with_images(validation, val_images)), *sets[1:]]


def _report(findings: list[str], path: Path) -> list[str]:
    with replacing(path) as scratch:
        scratch.write_text("".join(f"{line}\n" for line in findings or ["No faults."]), "utf-8", "backslashreplace")
    if not findings:
        return ["The labels have no faults."]
    return [
        f"{len(findings)} findings in the labels, all in {path}:",
        *(f"  {line}" for line in findings[:_FINDINGS_SHOWN]),
    ]


def _describe(schedule: Schedule, latest: Path | None) -> str:
    canvases = " or ".join(f"{width}x{height}" for width, height in schedule.canvases)
    shapes = len(schedule.canvases) * len(schedule.label_buckets)
    count = f"at most {shapes} shapes" if shapes > 1 else "one shape"
    return (
        f"An epoch has {schedule.steps_per_epoch} steps in {count}: "
        f"{canvases} pixels, with room for {' or '.join(map(str, schedule.label_buckets))} boxes."
    ) + (f" Going on from {latest}." if latest else "")
