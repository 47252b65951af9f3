"""Two real processes over gloo."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accel_detr
from tests.support.checks import assert_same_gradients
from tests.support.losses import criterion, problem
from tests.support.tiny import padded_batch, random_labels, stock_model, with_denoising

CASES = ("detr", "deformable", "rt-detr", "d-fine")


def trainable(case):
    model = accel_detr.optimize(stock_model(case), "cpu").train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()  # or each rank would normalise by its own half
    return model


def step(model, inputs, labels, rank=None):
    share = slice(None) if rank is None else slice(rank, rank + 1)
    loss = model(**{name: tensor[share] for name, tensor in inputs.items()}, labels=labels[share]).loss
    loss.backward()
    return loss.detach()


def check_denoising_normalisers(family, rank):
    """The ranks have as many denoising groups as the joint batch, but not as many boxes as each other."""
    case = problem(family, (5, 0, 5, 3))
    expected = case.solve(criterion(case))[0]
    share = slice(2 * rank, 2 * rank + 2)
    case.labels, case.predictions = case.labels[share], {name: t[share] for name, t in case.predictions.items()}
    for name, term in case.solve(criterion(case, across_ranks=True))[0].items():
        term = term.detach().clone()
        dist.all_reduce(term)
        assert term.item() / 2 == pytest.approx(expected[name].item(), rel=1e-9), name


def run_rank(rank, rendezvous):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)  # in fp32, rounding that depends on the batch size flips a few ReLUs
    batches = [(case, random_labels(counts)) for case in CASES for counts in ((5, 2), (1, 0))]
    joint = [trainable(case) for case, _ in batches]
    joint_losses = [step(model, padded_batch(model), labels) for model, (_, labels) in zip(joint, batches, strict=True)]

    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    for (case, labels), expected, expected_loss in zip(batches, joint, joint_losses, strict=True):
        model = trainable(case)
        loss = step(DistributedDataParallel(model), padded_batch(model), labels, rank)
        dist.all_reduce(loss)
        assert loss.item() / 2 == pytest.approx(expected_loss.item(), rel=1e-9), case
        assert_same_gradients(expected, model, tolerance=1e-6)

    # DDP raises on the second step if the first left a parameter without a gradient.
    model = accel_detr.optimize(with_denoising("rt-detr"), "cpu").train()
    parallel = DistributedDataParallel(model)
    for counts in ((3, 0), (0, 0), (2, 1)):
        assert step(parallel, padded_batch(model), random_labels(counts), rank).isfinite()

    # With a forward of its own, a model gets transformers' denoising queries: none on a rank without boxes.
    class Custom(type(stock_model("rt-detr"))):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    custom = accel_detr.optimize(Custom(with_denoising("rt-detr").config)).train()
    assert step(custom, padded_batch(custom), random_labels((3, 0)), rank).isfinite()

    for family in ("rt_detr", "d_fine"):
        check_denoising_normalisers(family, rank)

    if rank == 0:  # a collective here would fail, because the other rank never joins it
        with torch.no_grad():
            assert model.eval()(**padded_batch(model), labels=random_labels()).loss.isfinite()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one_joint_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "rendezvous",), nprocs=2)
