"""The cache under real processes: ranks, two runs at once, a kill, and a warm start."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import diffusion_kit as dk
from diffusion_kit.testing import randomize, tiny_text_encoder, tiny_vae


def project(folder, count, side=16):
    (folder / "photos").mkdir()
    for n, levels in enumerate(
        np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    ):
        Image.fromarray(levels).save(folder / f"photos/{n}.png")
        (folder / f"photos/{n}.txt").write_text(f"noise {n}")
    tiny_vae().write(folder / "vae")
    config = {
        "model": {"name": "sit-nano", "depth": 1, "vae": "vae"},
        "data": "photos",
        "cpu": True,
    }
    (folder / "run.json").write_text(
        json.dumps(config | {"cache": {"path": "cache", "shard_mb": 0.1}})
    )


def start(folder, *overrides):
    command = [
        sys.executable,
        "-m",
        "diffusion_kit",
        "cache",
        folder / "run.json",
        "--json",
        *overrides,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def counts(process):
    said = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(said)["latents"]


def entries(folder):
    return [len(load_file(shard)["table"]) for shard in folder.glob("cache/pixels-*/*.safetensors")]


def latent_model():
    model = dk.load("sit-nano", vae=tiny_vae(), text_encoder=tiny_text_encoder(), depth=1)
    randomize(model.denoiser)
    return model


@pytest.mark.slow
def test_ranks_share_the_encoding_and_train_as_one(tmp_path, quick_ranks):
    project(tmp_path, 12)
    data = dk.source(tmp_path / "photos", flip=True)
    options = {
        "steps": 3,
        "batch_size": 2,
        "optimizer": {"name": "sgd", "lr": 0.1},
        "cpu": True,
        "progress": False,
    }
    two = dk.fit(latent_model(), data, devices=2, cache=tmp_path / "cache", **options)
    one = dk.fit(latent_model(), data, accumulate=2, **options)

    assert two.encoded == {
        "latents": {"encoded": 24, "reused": 0},
        "text": {"encoded": 13, "reused": 0},
    }
    assert len(entries(tmp_path)) == 2 and sum(entries(tmp_path)) == 24
    assert [row["loss"] for row in two.history] == pytest.approx(
        [row["loss"] for row in one.history], rel=1e-4
    )


def test_a_warm_start_opens_no_picture_or_caption(tmp_path):
    project(tmp_path, 6)
    opened, watching = [], [True]
    sys.addaudithook(
        lambda event, args: watching and event == "open" and opened.append(str(args[0]))
    )
    try:
        for expected in (12, 0):
            opened.clear()
            dk.fit(
                latent_model(),
                tmp_path / "photos",
                steps=3,
                batch_size=4,
                cache=tmp_path / "cache",
                progress=False,
            )
            assert (
                len({path for path in opened if path.startswith(f"{tmp_path}/photos/")}) == expected
            )
    finally:
        watching.clear()


@pytest.mark.slow
def test_a_kill_keeps_every_finished_shard(tmp_path):
    project(tmp_path, 300, side=64)
    process = start(tmp_path)
    while len(entries(tmp_path)) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.communicate()
    kept = sum(entries(tmp_path))
    assert 0 < kept < 300
    assert counts(start(tmp_path, "devices=2")) == {"encoded": 300 - kept, "reused": kept}


@pytest.mark.sweep
def test_two_runs_fill_one_cache_at_once(tmp_path):
    project(tmp_path, 100, side=64)
    results = [counts(process) for process in [start(tmp_path), start(tmp_path, "batch_size=3")]]
    assert [sum(result.values()) for result in results] == [100, 100]
    assert counts(start(tmp_path)) == {"encoded": 0, "reused": 100}
