"""Each parallel plan, in real processes over gloo, against one process."""

import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from parallel_cases import ALL, CASES, LOOSE, RESUMED, SWEPT, TORCHRUN, build, train
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from diffusion_kit.tiny_pipelines import FAMILIES

pytestmark = pytest.mark.slow


def each(names):
    """Cases with as many ranks share one group of processes, and so one worker of pytest."""

    def marks(name):
        return [
            pytest.mark.xdist_group(f"{ALL[name]['devices']} ranks"),
            *[pytest.mark.sweep] * (name in SWEPT),
        ]

    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=marks(name)) for name in names]
    )


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """From a case's name to its folder, what each rank ended with, and what one process does."""
    folder = tmp_path_factory.mktemp("plans")
    chosen = [
        item.callspec.params["name"]
        for item in request.session.items
        if "results" in item.fixturenames
    ]

    @cache
    def together(devices):
        names = [name for name in dict.fromkeys(chosen) if ALL[name]["devices"] == devices]
        for name in set(names) & set(RESUMED):  # the ranks go on from one process's checkpoint
            pipeline = "pipeline" in name or "tensor" in name
            train(name, folder / name, replicas=devices // (2 if pipeline else 1), stop=2)
        command = [
            *TORCHRUN,
            f"--nproc-per-node={devices}",
            Path(__file__).with_name("parallel_cases.py"),
            folder,
        ]
        return subprocess.run(
            [*command, *names], capture_output=True, text=True, timeout=1800, env=os.environ
        ).stderr

    def result(name):
        said, devices = together(ALL[name]["devices"]), ALL[name]["devices"]
        assert (folder / f"{name}.0.pt").exists(), said[-9000:]
        ranks = [torch.load(folder / f"{name}.{rank}.pt") for rank in range(devices)]
        assert [rank["world_size"] for rank in ranks] == [devices] * devices
        for rank in ranks[1:]:
            assert_close(rank["weights"], ranks[0]["weights"], atol=0, rtol=0)
        return folder, ranks, train(name, folder / f"{name}-alone", ranks[0]["replicas"])

    return result


def assert_trained_alike(ours, alone):
    assert ours["history"] == [pytest.approx(row, rel=1e-5) for row in alone["history"]]
    assert_close(ours["weights"], alone["weights"], atol=2e-6, rtol=1e-5)
    assert_close(ours["ema"], alone["ema"], atol=2e-6, rtol=1e-5)


def test_every_family_that_offers_a_plan_has_a_case():
    for family in ["plain", *FAMILIES[1:]]:
        model = build(family, {})
        offered = {"tensor": model.tensor_plan, "pipeline": model.can_pipeline}
        tried = {
            spec["parallel"]
            for spec in CASES.values()
            if spec["family"] == family and spec["devices"] == 2
        }
        assert {"fsdp", *(plan for plan, is_offered in offered.items() if is_offered)} <= tried, (
            family
        )


@each(CASES)
def test_a_plan_trains_as_one_process_does(name, results):
    folder, ranks, alone = results(name)
    whole = torch.cat([gradient.flatten() for gradient in alone["gradients"].values()]).norm()
    for key, gradient in alone["gradients"].items():
        held = [rank["gradients"][key] for rank in ranks if key in rank["gradients"]]
        # A key's bias has no true gradient, only rounding, so the bound has a floor.
        assert held and all(
            (ours - gradient).norm() <= 1e-5 * gradient.norm() + 1e-7 * whole for ours in held
        ), key
    assert_trained_alike(ranks[0], alone)

    share = max(rank["held"] for rank in ranks) / alone["held"]
    assert share == 1 if CASES[name]["parallel"] == "ddp" else share < 0.85

    ours, theirs = folder / name, folder / f"{name}-alone"
    files = [
        sorted(
            path.relative_to(run)
            for part in ("final", "samples")
            for path in (run / part).rglob("*.*")
        )
        for run in (ours, theirs)
    ]
    assert files[0] == files[1] and files[0]  # of the export and the samples
    for file in files[0]:
        if file.suffix == ".safetensors":
            assert_close(load_file(ours / file), load_file(theirs / file), atol=2e-6, rtol=1e-5)
        elif file.suffix == ".png":
            assert (
                np.abs(
                    np.array(Image.open(ours / file), int) - np.array(Image.open(theirs / file))
                ).max()
                <= 1
            )
        elif file.suffix == ".json":
            assert (ours / file).read_text() == (theirs / file).read_text()


@each(LOOSE)
def test_a_plan_follows_one_process_where_rounding_differs(name, results):
    _, ranks, alone = results(name)
    assert ranks[0]["history"] == [pytest.approx(row, rel=0.02) for row in alone["history"]]
    assert {key: w.dtype for key, w in ranks[0]["weights"].items()} == {
        k: w.dtype for k, w in alone["weights"].items()
    }


@each(RESUMED)
def test_checkpoints_pass_between_a_plan_and_one_process(name, results):
    folder, ranks, alone = results(name)
    assert_trained_alike(ranks[0], alone)
    assert len(list(folder.glob(f"{name}-half/checkpoints/step-000002/shard-*.safetensors"))) > 1
    resumed = train(name, folder / f"{name}-half", ranks[0]["replicas"])
    assert_trained_alike(resumed, alone)
    assert resumed["seen"].tolist() == ranks[0]["seen"].tolist() == [4, 4]
