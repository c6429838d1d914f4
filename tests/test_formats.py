"""What an earlier release stored still opens. Never rewrite the samples in formats/: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.config import fit_config, read_config

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("run-1", {"label": "Bag"}),
        ("lora-1", {}),
        ("latent-1", {"prompt": "a fox"}),
        ("addons-1", {"label": "dark", "sampler": "sde"}),
        ("run-2", {}),
    ],
)
def test_a_stored_export_draws_the_picture_that_it_drew(name, prompt):
    (picture,) = dk.load(FORMATS / name).sample(prompt | {"num_inference_steps": 3})
    assert (
        np.abs(np.array(picture, dtype=int) - np.array(Image.open(FORMATS / f"{name}.png"))).max()
        <= 1
    )


def test_a_stored_config_still_trains(tmp_path):
    run = fit_config(read_config(FORMATS / "run-1/config.yaml", [f"out={tmp_path}"]))
    assert [row["lr"] for row in run.history] == pytest.approx([0.1, 0.05])


def test_a_stored_cache_still_serves_its_model(tmp_path):
    """Fails if a key, an encoder's identity or the shard format changes, any of which would void users' caches."""
    model, cache = (
        dk.load(FORMATS / "latent-1"),
        dk.Cache(shutil.copytree(FORMATS / "cache-1", tmp_path / "c"), "bf16"),
    )
    data = dk.source(FORMATS / "cache-1-pictures", resolution=8, flip=True)
    assert cache.fill(model, data) == {
        "latents": {"encoded": 0, "reused": 4},
        "text": {"encoded": 0, "reused": 3},
    }

    def inputs(**options):
        batch = next(dk.batches(data, model=model, **options))
        return batch.encoded, model.condition(batch.captions, batch.labels)

    assert_close(inputs(cache=cache), inputs(), rtol=0.01, atol=1e-3)


def train_on(**options):
    """The run that is stored in checkpoint-1, whose first checkpoint has a LoRA's weights, Adam's state and an EMA."""
    model, data = dk.load(FORMATS / "lora-1"), dk.source(FORMATS / "cache-1-pictures", resolution=8)
    return dk.fit(
        model, data, steps=3, optimizer={"lr": 0.01}, ema=0.3, cpu=True, progress=False, **options
    )


def train_sharded(**options):
    """The run that is stored in shards-1 and shards-2, which two processes began under FSDP."""
    model, data = (
        dk.load(FORMATS / "shards-1-model"),
        dk.source(FORMATS / "cache-1-pictures", resolution=8),
    )
    return dk.fit(
        model, data, steps=3, optimizer={"lr": 0.01}, ema=0.3, cpu=True, progress=False, **options
    )


@pytest.mark.parametrize("name", ["shards-1", "shards-2"])
def test_a_stored_sharded_checkpoint_still_resumes(name, tmp_path):
    resumed = train_sharded(
        out=shutil.copytree(FORMATS / name, tmp_path / "run"), resume=True, accumulate=2
    )
    assert resumed.timing[0] == json.loads((FORMATS / name / "timing.jsonl").read_text())
    assert resumed.history == [
        pytest.approx(row, rel=1e-3) for row in train_sharded(accumulate=2).history
    ]


def test_a_stored_checkpoint_still_resumes(tmp_path):
    """Fails too if a run's identity is worked out in another way, which would refuse users' runs."""
    resumed = train_on(out=shutil.copytree(FORMATS / "checkpoint-1", tmp_path / "run"), resume=True)
    unbroken = train_on()
    assert resumed.timing[0] == json.loads(
        (FORMATS / "checkpoint-1/checkpoints/step-000001/timing.jsonl").read_text()
    )
    assert resumed.history == [pytest.approx(row, rel=1e-3) for row in unbroken.history]
    assert_close(resumed.ema.weights, unbroken.ema.weights, atol=1e-3, rtol=0)


def train_methods(*addons, **options):
    model, data = (
        dk.load(FORMATS / "methods-1-model"),
        dk.source(FORMATS / "cache-1-pictures", resolution=8),
    )
    addons = [dk.Sprint(start=1, end=1), *addons]
    return dk.fit(
        model, data, addons=addons, optimizer={"lr": 0.01}, cpu=True, progress=False, **options
    )


def test_a_run_of_format_1_keeps_its_methods_defaults(tmp_path):
    out = shutil.copytree(FORMATS / "methods-1", tmp_path / "run")
    for steps in (2, 3):  # twice, since going on rewrites run.json
        run = train_methods(dk.Sra(block=0, target=1), steps=steps, out=out, resume=True)
    released = {
        "loss/denoise": 2.1919599,
        "loss/sra": 0.2210704,
    }  # its second update, by the release that stored it
    assert {key: run.history[1][key] for key in released} == pytest.approx(released, rel=1e-4)


def test_a_checkpoint_of_format_2_takes_its_log_from_its_run(tmp_path):
    resumed = train_methods(
        steps=3, out=shutil.copytree(FORMATS / "run-2", tmp_path / "run"), resume=True
    )
    assert resumed.history == [
        pytest.approx(row, rel=1e-3) for row in train_methods(steps=3).history
    ]
