"""Loads checkpoints without running their code or unpickling their files."""

import hashlib
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from accel_detr.errors import AccelDetrError, InputError, UnsupportedModelError, one_line
from accel_detr.models.compat.transformers4 import make_savable
from accel_detr.models.families import FAMILIES
from accel_detr.models.rewrite import supported_models

Source = str | os.PathLike[str]
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_model(source: Source, allow_pickle: bool = False) -> Any:
    """The stock fp32 model from a hub name or a folder, in eval mode."""
    name = _resolve(source, "config.json")
    place = _cached(name, ["config.json"], ["model.safetensors", *["pytorch_model.bin"] * allow_pickle])
    with _explained(place):
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        if config.model_type not in FAMILIES:
            raise UnsupportedModelError(f"{name} is a {config.model_type!r} model. {supported_models()}")
        if getattr(config, "use_pretrained_backbone", False):
            config.use_pretrained_backbone = False  # 4.55 would download weights that the checkpoint then overwrites
        model, report = _model_class(config).from_pretrained(
            place,
            config=config,
            use_safetensors=None if allow_pickle else True,
            use_kernels=False,  # 5.x would fetch and run code from the hub
            output_loading_info=True,
        )
    model.name_or_path = model.config.name_or_path = name  # which an adapter records as its base
    missing = sorted(set(report["missing_keys"]) & dict(model.named_parameters()).keys())
    if missing:
        warnings.warn(
            f"{name} lacks {len(missing)} of {type(model).__name__}'s weights, such as {missing[0]}. They are random, "
            "so the results may mean nothing.",
            stacklevel=2,
        )
    return make_savable(model.float().eval())


def load_processor(source: Source, with_tokenizer: bool = False) -> Any:
    name = _resolve(source, *_PROCESSOR_FILES)
    tokenizer = [["tokenizer_config.json"], ["tokenizer.json", "vocab.txt", "merges.txt"]] * with_tokenizer
    with _explained(place := _cached(name, _PROCESSOR_FILES, *tokenizer)):
        kind = transformers.AutoProcessor if with_tokenizer else transformers.AutoImageProcessor
        processor = kind.from_pretrained(place, trust_remote_code=False)
    if getattr(processor, "pad_size", None) and _is_from_first_release(Path(name)):
        processor.pad_size = None
    return processor


def _cached(name: str, *needs: Sequence[str]) -> str:
    """The model's folder in the hub's cache, if that has a file of each group. Otherwise the name.

    From a folder, nothing asks the hub or waits for it. `local_files_only` does not ensure that.
    """
    if os.path.isdir(name):
        return name
    cache = vars(transformers.utils).get("TRANSFORMERS_CACHE")  # 4.55 has a setting of its own
    with suppress(ValueError):  # loading will say what is wrong with the name
        found = [[huggingface_hub.try_to_load_from_cache(name, file, cache) for file in files] for files in needs]
        paths = [[path for path in group if isinstance(path, str)] for group in found]
        return os.path.dirname(paths[0][0]) if all(paths) else name
    return name


def _is_from_first_release(folder: Path) -> bool:
    """Its `train` saved a processor's `pad_size`, although the model had learnt without that canvas."""
    depth = {"last": 1}.get(folder.absolute().name, 2 if folder.absolute().parent.name == "checkpoints" else 0)
    with suppress(OSError, ValueError, TypeError, KeyError):
        run = json.loads(folder.joinpath(*[".."] * depth, "run.json").read_bytes())
        return run["format"] == 1 and "images in a step" in run
    return False


def fingerprint(source: Source) -> str:
    """A hub name, or for a folder a digest of the model in it, which may be saved over or moved."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return os.fspath(source)
    digest = hashlib.sha256()
    for file in sorted(
        path for kind in ("*config.json", "*.safetensors", "pytorch_model*") for path in folder.glob(kind)
    ):
        with suppress(OSError), file.open("rb") as opened:  # loading it will say what is wrong
            while chunk := opened.read(2**20):
                digest.update(chunk)
    return f"files {digest.hexdigest()[:12]}"


def files_of(source: Source) -> list[Path]:
    """Those of a model's folder that make up the model."""
    kinds = (
        "*config.json",
        "*.safetensors*",
        "pytorch_model*",
        "tokenizer.json",
        "*_tokens*.json",
        "vocab.json",
        "run.json",
    )
    return [path for kind in kinds for path in Path(source).expanduser().glob(kind)]


def _model_class(config: Any) -> Any:
    saved_as = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    if getattr(saved_as, "config_class", None) is type(config):
        return saved_as
    return getattr(transformers, FAMILIES[config.model_type].model_class)


def _resolve(source: Source, *needed: str) -> str:
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_dir():
        if not any((path / file).is_file() for file in needed):
            raise InputError(f"Model folder {name} has no {needed[0]}. Write it there with save_pretrained.")
        return str(path)
    if path.is_file():
        raise InputError(f"Model {name} is a file. Give the folder that holds config.json and the weights.")
    if not name or name.startswith((".", "/", "~")) or "\\" in name or name.count("/") > 1 or name.endswith("/"):
        raise InputError(f"Model folder {name!r} does not exist. Check the path.")
    return name


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers 5 shows one for each load and each save."""
    was_on = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            transformers.logging.enable_progress_bar()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Replaces transformers' pages of logs and advice by one error."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("transformers", "huggingface_hub"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    except AccelDetrError:
        raise
    except Exception as error:  # each of the hub, JSON, safetensors and torch has errors of its own
        raise InputError(_load_failure(name, error)) from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _load_failure(name: str, error: Exception) -> str:
    for file in filter(os.path.isfile, files_of(name)):
        try:
            file.open("rb").close()
        except PermissionError:  # which safetensors reports as a missing file
            return f"{file} may not be read. Check its permissions."
    if "safetensors" in str(error) and isinstance(error, OSError):
        return (
            f"Model {name} has no model.safetensors. If it has pickled weights (pytorch_model.bin) that you trust, "
            "pass --allow-pickle (allow_pickle=True in Python)."
        )
    if Path(name).is_dir():
        return f"Cannot load the model in {name} ({one_line(error)}). Check that its files are whole."
    return (
        f"Cannot load model {name} ({one_line(error)}). Check the name and the connection to the Hugging Face hub, "
        "or give a local folder."
    )
