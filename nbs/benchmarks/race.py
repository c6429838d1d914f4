"""What the pages on time to quality share: the data, the two sides, the judges and the clock."""

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np
from timing import in_turns

import diffusion_kit as dk
from diffusion_kit.config import read_config
from diffusion_kit.core.identity import digest_of
from diffusion_kit.evaluate.scoring.judge import judge_from
from diffusion_kit.testing import tiny_table

Settings = Mapping[str, Any]  # arguments of `fit`, and those of `load` under "model"

QUICK = bool(os.environ.get("QUICK"))  # how the tests run these pages
_scratch = TemporaryDirectory()
OUT = Path(_scratch.name) if QUICK else Path(__file__).parents[2] / "runs" / "benchmarks"

ON_THE_HUB = {"cifar-10": "uoft-cs/cifar10", "fashion-mnist": "zalando-datasets/fashion_mnist"}
# Each with the side at which it sees pictures. Only the first has a part in tuning.
JUDGES = {
    "DINOv2": ("facebook/dinov2-small", 56),
    "ResNet-50": ("microsoft/resnet-50", 64),
    "ViT-B": ("google/vit-base-patch16-224", 64),
}
VAE = {"name": "stabilityai/sd-vae-ft-ema", "dtype": "bf16"}  # of the flowers
SAMPLING = {"num_inference_steps": 1 if QUICK else 16}  # of Euler's, unguided

RECIPE = {key: value for key, value in read_config(Path("nano"), []).items() if key != "data"}
BASELINE = {  # the best in `baseline.ipynb`
    "model": {"name": "sit-nano", "patch_size": 2},
    "objective": {"condition_dropout": 0},
    "optimizer": {"name": "adamw", "lr": 1e-3, "betas": [0.9, 0.95]},
    "schedule": {"name": "constant", "warmup": 100},
    "clip_norm": 1.0,
    "ema": {"sigma_rel": 0.1, "snapshot_every": 250},
    "checkpoint": {"every": 500, "keep": 100},
    "batch_size": 8,
    "steps": 8000,
}
BASELINE_EMA = {"sigma_rel": 0.05}


@functools.cache
def split(task: str, name: str) -> Any:
    """A task's test split, or its first 20,000 training pictures with a tenth held out.

    They come from `DATA/task/name.parquet` if `DATA` is set, and otherwise from the Hub.
    The flowers are in the folder `FLOWERS`, and their held-out pictures are their test split.
    """
    holdout = 0.1 if name == "train" else 0
    if QUICK:
        return dk.source(tiny_table(80, mode="RGB"), holdout=holdout)
    if task == "flowers":
        photos = os.environ.get("FLOWERS", "flower_photos")
        flowers = dk.source(photos, resolution=(64, 64), holdout=0.1)
        return flowers if name == "train" else flowers.held_out
    if folder := os.environ.get("DATA"):
        return dk.source(Path(folder, task, f"{name}.parquet"), holdout=holdout)
    table = datasets.load_dataset(ON_THE_HUB[task], split=f"{name}[:20000]")
    return dk.source(table, holdout=holdout)


def fit(task: str, settings: Settings, seed: int, **more: Any) -> Any:
    """A new run on a task. `more` are further arguments of `dk.fit`."""
    data = split(task, "train")
    arguments = {**settings, "seed": seed, "workers": 0, "log": {"level": "error"}, **more}
    if QUICK:
        arguments["steps"] = 3
    options = dict(arguments.pop("model"))
    if task == "flowers":
        options["vae"] = VAE
        arguments["cache"] = {"path": OUT / task / "cache"}
    model = dk.load(data=data, seed=seed, **options)
    return dk.fit(model, data, progress=False, **arguments)


def trained(task: str, settings: Settings, seed: int) -> Path:
    """The folder of this run. One that is there already must be of the same model and data."""
    folder = OUT / task / f"{digest_of(settings)[:10]}-seed{seed}"
    fit(task, settings, seed, out=folder, resume=True)
    if not (folder / "final").exists():  # or it would be scored early, and timed in full
        raise RuntimeError(f"The run in {folder} was stopped. Run this again to finish it.")
    return folder


@functools.cache
def _judge(name: str) -> Any:
    return judge_from(*JUDGES[name])


def scored(weights: Path, real: Any, judge: str, **more: Any) -> dk.Score:
    """The score of 500 samples of a run, against 2,000 of the `real` pictures."""
    return dk.score(
        weights,
        real=real,
        judge=_judge(judge),
        samples=4 if QUICK else 500,
        sampling=SAMPLING,
        references=2000,
        searched=0,
        progress=False,
        **more,
    )


def tuning_score(weights: Path, **more: Any) -> float:
    """The distance that both sides are tuned by: DINOv2's, from the held-out pictures."""
    held_out = split("cifar-10", "train").held_out
    return scored(weights, held_out, "DINOv2", **more).frechet_distance


def update_seconds(task: str, sides: Mapping[str, Settings], rounds: int, seconds: float) -> Any:
    """Each side's mean time for an update through `fit`, in turns of about `seconds`."""

    def turn(settings: Settings, steps: int) -> float:
        # Snapshots need a folder, and are left out of the time.
        ema = settings["ema"] | {"snapshot_every": None} if "ema" in settings else None
        run = fit(task, settings, seed=0, steps=steps + 2, checkpoint=None, ema=ema)
        return float(np.mean([row["seconds"] for row in run.timing[2:]]))  # two allocate memory

    turns = {
        name: functools.partial(turn, settings, math.ceil(seconds / turn(settings, 3)))
        for name, settings in sides.items()
    }
    return in_turns(turns, 1 if QUICK else rounds)
