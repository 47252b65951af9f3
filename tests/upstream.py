"""transformers' `ModelTesterMixin`, on each family's small model, stock and optimized. ci/upstream.sh fetches it.

A test that fails on stock too asks for something that the family lacks, and is counted apart.
"""

import contextlib
import copy
import importlib
import io
import sys
import types
import unittest
import warnings
from collections import Counter
from unittest import mock

import torch
import transformers

import accel_detr
from tests.support import tiny

CASES = "detr-native table-transformer-native conditional-native dab deformable-two-stage rt-detr rt-detr-v2 d-fine"
CASES += " deimv2 lw-detr rf-detr grounding-dino mm-grounding-dino omdet-turbo mask2former"


def load_mixin(folder):
    """The source distribution lacks the two mixins that it imports, which are for generation and for exporters."""
    for name, attributes in {
        "upstream": {"__path__": [folder]},
        "upstream.exporters.test_export": {"ExportTesterMixin": type("ExportTesterMixin", (), {})},
        "upstream.generation.test_utils": {"GenerationTesterMixin": type("GenerationTesterMixin", (), {})},
    }.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(attributes)
    return importlib.import_module("upstream.test_modeling_common").ModelTesterMixin


def suite_for(case, mixin):
    model = tiny.stock_model(case)
    config, inputs = model.config, tiny.padded_batch(model)

    class Tester:
        batch_size, is_training = 2, case != "omdet-turbo"
        num_hidden_layers, seq_length = getattr(config, "encoder_layers", 2), 12

        def prepare_config_and_inputs_for_common(self):
            return copy.deepcopy(config), copy.deepcopy(inputs)

    def prepare(self, inputs_dict, model_class, return_labels=False):
        labels = tiny.random_labels() if return_labels else []
        if case == "mask2former" and labels:
            return inputs_dict | {
                "mask_labels": [x["masks"] for x in labels],
                "class_labels": [x["class_labels"] for x in labels],
            }
        return copy.deepcopy(inputs_dict) | ({"labels": labels} if labels else {})

    members = {"model_tester": Tester(), "all_model_classes": (type(model),), "_prepare_for_class": prepare}
    members |= {"is_encoder_decoder": config.is_encoder_decoder, "test_resize_embeddings": False}
    return type(type(model).__name__ + "Test", (mixin, unittest.TestCase), members)


@contextlib.contextmanager
def optimizing(model_class, made):
    """Each model that a test builds or loads."""
    build, load = model_class.__init__, model_class.from_pretrained.__func__

    def optimized(model):
        is_spread = any(hasattr(module, "_hf_hook") for module in model.modules())
        if not (is_spread or any(parameter.is_meta for parameter in model.parameters())):
            made.append(accel_detr.optimize(model) and 1)

    def init(self, *args, **kwargs):
        build(self, *args, **kwargs)
        optimized(self)

    def from_pretrained(kind, *args, **kwargs):
        result = load(kind, *args, **kwargs)
        optimized(result[0] if isinstance(result, tuple) else result)
        return result

    with mock.patch.multiple(model_class, __init__=init, from_pretrained=classmethod(from_pretrained)):
        yield


def failure_of(test):
    """None if it passes."""
    result = unittest.TestResult()
    transformers.set_seed(0)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        test.run(result)
    torch.set_default_dtype(torch.float32)
    return "skipped" if result.skipped else next((text for _, text in result.errors + result.failures), None)


def main(folder, *cases):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    mixin, counts, made = load_mixin(folder), Counter(), []
    for case in cases or CASES.split():
        suite = suite_for(case, mixin)
        for name in unittest.defaultTestLoader.getTestCaseNames(suite):
            if on_stock := failure_of(suite(name)):
                counts["skipped" if on_stock == "skipped" else "fail on stock"] += 1
                continue
            before = len(made)
            with optimizing(suite.all_model_classes[0], made):
                failure = failure_of(suite(name))
            verdict = "pass" if len(made) > before else "pass without a model"
            counts[verdict if not failure else "fail through us"] += 1
            if failure:
                print(f"{case}: {name}", *failure.strip().splitlines()[-6:], sep="\n    ", flush=True)
    print(dict(counts))
    return bool(counts["fail through us"]) or not counts["pass"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
