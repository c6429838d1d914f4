"The task that the pages on time to quality share: the data, the judge and the baseline."

import os
from pathlib import Path
from typing import Any

import datasets
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import diffusion_kit as dk

QUICK = bool(os.environ.get("QUICK"))  # how the tests run these pages
OUT = None if QUICK else Path(__file__).parents[2] / "runs" / "benchmarks"  # finished runs are reused
BASELINE = {
    "steps": 4 if QUICK else 3000,
    "batch_size": 64,
    "optimizer": {"name": "adamw", "lr": 4e-3},  # the best in `baseline.ipynb`
    "schedule": {"name": "constant", "warmup": 100},
    "ema": {"decay": 0.99},
}


def split(name: str) -> Any:
    "The first 20,000 training pictures, or the test split; from the folder `FASHION_MNIST`, or else from the Hub."
    if QUICK:
        few = list(dk.source("demo:fashion-mnist"))[name == "test" :: 28]
        images = [((each.pixels[0] + 1) * 127.5).round().byte().numpy() for each in few]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
        return datasets.Dataset.from_dict({"image": images, "label": [each.label for each in few]}, features)
    if folder := os.environ.get("FASHION_MNIST"):
        table = datasets.Dataset.from_parquet(str(Path(folder, f"{name}.parquet")))
    else:
        table = datasets.load_dataset("zalando-datasets/fashion_mnist", split=name)
    return table.take(min(len(table), 20_000))


def tuning_data() -> Any:
    "The training split, of which a tenth is held out to tune on."
    return dk.source(split("train"), holdout=0.1)


def classifier() -> nn.Sequential:
    "A small convolutional classifier. Its weights are stored, so that scores compare between machines."
    stages = [(1, 16), (16, 32), (32, 64)]
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for i, o in stages),
        nn.Sequential(nn.Flatten(), nn.Linear(64 * 3 * 3, 64), nn.ReLU()),
        nn.Linear(64, 10),
    )
    if not (path := Path(__file__).with_name("fashion_classifier.safetensors")).exists():
        batch, optimizer = dk.Batch.of(list(tuning_data())), torch.optim.Adam(net.parameters(), 2e-3)
        labels = torch.tensor(batch.labels)
        for some in (some for _ in range(6) for some in torch.randperm(len(labels)).split(64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(batch.pixels[some]), labels[some]).backward()
            optimizer.step()
        save_file(net.state_dict(), path)
    net.load_state_dict(load_file(path))
    return net.eval()


def quality() -> dk.Quality:
    "Fréchet distance on the classifier's 64 last features, for unguided samples from 16 Euler steps."
    sampling = {"guidance_scale": 1, "num_inference_steps": 2 if QUICK else 16}
    return dk.Quality(20 if QUICK else 2000, encoder=classifier()[:-1], references=10_000, sampling=sampling)
