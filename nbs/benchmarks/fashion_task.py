"What the pages on few-step sampling share: Fashion-MNIST, and a small classifier as a judge."

import os
from pathlib import Path
from typing import Any

import datasets
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import diffusion_kit as dk

QUICK = bool(os.environ.get("QUICK"))  # how the tests run these pages
OUT = (
    None if QUICK else Path(__file__).parents[2] / "runs" / "benchmarks"
)  # finished runs are reused


def split(name: str) -> Any:
    """The first 20,000 training pictures, or the test split.

    They come from `DATA/fashion-mnist/name.parquet` if `DATA` is set, and otherwise from the Hub.
    """
    if QUICK:
        few = list(dk.source("demo:fashion-mnist"))[name == "test" :: 28]
        images = [((each.pixels[0] + 1) * 127.5).round().byte().numpy() for each in few]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
        return datasets.Dataset.from_dict(
            {"image": images, "label": [each.label for each in few]}, features
        )
    if folder := os.environ.get("DATA"):
        table = datasets.Dataset.from_parquet(str(Path(folder, "fashion-mnist", f"{name}.parquet")))
    else:
        table = datasets.load_dataset("zalando-datasets/fashion_mnist", split=name)
    return table.take(min(len(table), 20_000))


def tuning_data() -> Any:
    "The training split, of which a tenth is held out to tune on."
    return dk.source(split("train"), holdout=0.1)


def classifier() -> nn.Sequential:
    """A small convolutional classifier.

    Its weights are stored, so that scores compare between machines. Its features forgive speckle
    that DINOv2 and the eye do not, so it is never the only judge.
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
