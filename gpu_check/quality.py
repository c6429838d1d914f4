"""Stage d: a plain SiT against the stack of the recipe `speedrun`.

Both train on the user's colour pictures at 32x32.
"""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

import diffusion_kit as dk
from diffusion_kit.config import read_config

from .stage import Figures, Stage, require


def is_here(encoder: str) -> bool:
    if Path(encoder).exists():
        return True
    return encoder.count("/") == 1 and isinstance(
        try_to_load_from_cache(encoder, "model.safetensors"), str
    )


def classifier_features(stage: Stage, data: Any) -> nn.Module:
    """A small classifier that is trained on the spot, less its last layer.

    It is a weak judge, for want of any other.
    """
    torch.manual_seed(0)
    widths = [(3, 32), (32, 64), (64, 128)]
    layers = [
        (nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o), nn.ReLU(), nn.MaxPool2d(2))
        for i, o in widths
    ]
    features = nn.Sequential(
        *(nn.Sequential(*each) for each in layers), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    network = nn.Sequential(features, nn.Linear(128, len(data.classes))).to(stage.device)
    everything = dk.Batch.of([data[row] for row in torch.randperm(len(data))[:20_000].tolist()])
    assert everything.pixels is not None
    pixels = everything.pixels.to(stage.device)
    labels = torch.tensor(everything.labels, device=stage.device)
    optimizer = torch.optim.AdamW(network.parameters(), 2e-3)
    for _ in range(2 if stage.tiny else 1500):
        rows = torch.randint(len(labels), (128,), device=stage.device)
        nn.functional.cross_entropy(network(pixels[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return features.eval()


def stack(encoder: str | None) -> dict[str, Any]:
    """What the recipe adds to a plain SiT. REG is left out if there is no `encoder`."""
    recipe = read_config(Path("speedrun"))
    addons = [addon for addon in recipe["addons"] if addon["name"] != "reg"]
    if encoder:
        (reg,) = (addon for addon in recipe["addons"] if addon["name"] == "reg")
        addons.insert(0, reg | {"encoder": encoder, "max_side": 112})
    layers = {key: value for key, value in recipe["model"].items() if key not in ("name", "vae")}
    return {"model": layers, "addons": addons, "objective": recipe["objective"]}


def race(stage: Stage) -> Figures:
    data = dk.source(stage.data, resolution=(32, 32), flip=True, holdout=0.1)
    require(
        data.classes and data.channels == 3, f"{stage.data} must hold colour pictures in classes."
    )
    encoder = stage.encoder if is_here(stage.encoder) else None
    judge = dk.Quality(
        samples=8 if stage.tiny else 2000,
        encoder=encoder or classifier_features(stage, data),
        side=112,
        sampling={"guidance_scale": 1, "num_inference_steps": 2 if stage.tiny else 16},
    )
    steps = 2 if stage.tiny else 1000
    tiny_model = {"name": "sit-nano", "depth": 6, "width": 16, "heads": 2}
    result = dk.compare(
        {"baseline": {}, "speedrun": stack(encoder)},
        tiny_model if stage.tiny else "sit-s",
        data,
        seeds=1,
        every=steps // 2,
        quality=judge,
        steps=steps,
        batch_size=4 if stage.tiny else 128,
        optimizer={"name": "adamw", "lr": 5e-4},
        schedule={"warmup": steps // 20},
        clip_norm=1.0,
        ema={"decay": 0.99, "warmup": True},
        precision="bf16",
        tf32=True,
        checkpoint=False,
        progress=False,
    )
    require(not result.diverged, "The stack diverged.")
    result.grid().save(stage.out / "quality-samples.png")
    result.plot().savefig(stage.out / "quality-curves.png")

    figures: Figures = {
        "judge": Path(encoder).name if encoder else "a small classifier",
        "with_reg": bool(encoder),
    }
    for name, row in result.table.iterrows():
        figures[f"{name}_frechet_distance"] = float(row["quality"])
        figures[f"{name}_held_out_loss"] = float(row["held_out_loss"])
        figures[f"{name}_step_ms"] = float(row["step_ms"])
    return figures | {"steps": steps, "seeds": 1}


def run(stage: Stage) -> None:
    if stage.data:
        stage.check("baseline and speedrun", race)
    else:
        stage.skip(
            "baseline and speedrun", "It needs real pictures. Name a folder of classes with DATA=."
        )
