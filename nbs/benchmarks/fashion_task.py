"The task that the pages on time to quality share: the data, the judge and the baseline."

import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from timing import in_turns
from torch import nn

import diffusion_kit as dk
from diffusion_kit.config import read_config

QUICK = bool(os.environ.get("QUICK"))  # how the tests run these pages
OUT = (
    None if QUICK else Path(__file__).parents[2] / "runs" / "benchmarks"
)  # finished runs are reused
BASELINE = {
    "steps": 4 if QUICK else 3000,
    "batch_size": 64,
    "optimizer": {"name": "adamw", "lr": 4e-3},  # the best in `baseline.ipynb`
    "schedule": {"name": "constant", "warmup": 100},
    "ema": {"decay": 0.99},
}
RECIPE = {
    key: value
    for key, value in read_config(Path("nano"), ["steps=4"] * QUICK).items()
    if key != "data"
}


def split(name: str) -> Any:
    """The first 20,000 training pictures, or the test split.

    They come from the folder `FASHION_MNIST`, or else from the Hub.
    """
    if QUICK:
        few = list(dk.source("demo:fashion-mnist"))[name == "test" :: 28]
        images = [((each.pixels[0] + 1) * 127.5).round().byte().numpy() for each in few]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
        return datasets.Dataset.from_dict(
            {"image": images, "label": [each.label for each in few]}, features
        )
    if folder := os.environ.get("FASHION_MNIST"):
        table = datasets.Dataset.from_parquet(str(Path(folder, f"{name}.parquet")))
    else:
        table = datasets.load_dataset("zalando-datasets/fashion_mnist", split=name)
    return table.take(min(len(table), 20_000))


def tuning_data() -> Any:
    "The training split, of which a tenth is held out to tune on."
    return dk.source(split("train"), holdout=0.1)


def classifier() -> nn.Sequential:
    """A small convolutional classifier.

    Its weights are stored, so that scores compare between machines.
    """
    stages = [(1, 16), (16, 32), (32, 64)]
    torch.manual_seed(0)
    net = nn.Sequential(
        *(
            nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
            for i, o in stages
        ),
        nn.Sequential(nn.Flatten(), nn.Linear(64 * 3 * 3, 64), nn.ReLU()),
        nn.Linear(64, 10),
    )
    if not (path := Path(__file__).with_name("fashion_classifier.safetensors")).exists():
        batch = dk.Batch.of(list(tuning_data()))
        optimizer = torch.optim.Adam(net.parameters(), 2e-3)
        labels = torch.tensor(batch.labels)
        for some in (some for _ in range(6) for some in torch.randperm(len(labels)).split(64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(batch.pixels[some]), labels[some]).backward()
            optimizer.step()
        save_file(net.state_dict(), path)
    net.load_state_dict(load_file(path))
    return net.eval()


def quality(real: Any = None) -> dk.Quality:
    """Fréchet distance on the classifier's 64 last features.

    The samples are unguided, from 16 Euler steps.
    """
    sampling = {"guidance_scale": 1, "num_inference_steps": 2 if QUICK else 16}
    samples = 20 if QUICK else 2000
    return dk.Quality(
        samples, encoder=classifier()[:-1], references=10_000, sampling=sampling, real=real
    )


def update_seconds(
    data: Any, variants: Mapping[str, Mapping[str, Any]], rounds: int, seconds: float
) -> Any:
    """Each variant's mean time for an update, in each round.

    They take turns of about `seconds`, through `fit`.
    """

    def turn(settings: Mapping[str, Any], steps: int) -> float:
        options = {**settings, "steps": steps + 2, "log": {"level": "error"}}
        model = dk.load(data=data, **{"name": "sit-nano", **options.pop("model", {})})
        run = dk.fit(model, data, progress=False, **options)
        return float(
            np.mean([row["seconds"] for row in run.timing[2:]])
        )  # the first two allocate memory

    lengths = {
        name: 1 if QUICK else math.ceil(seconds / turn(each, 3)) for name, each in variants.items()
    }
    return in_turns(
        {name: partial(turn, each, lengths[name]) for name, each in variants.items()}, rounds
    )
