"""What an earlier release stored still opens. Never rewrite a sample in formats/: add new ones."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn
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
        ("compare-2", {}),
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
    """A change to a key, an encoder's identity or the shard format would void users' caches."""
    model = dk.load(FORMATS / "latent-1")
    cache = dk.Cache(shutil.copytree(FORMATS / "cache-1", tmp_path / "c"), "bf16")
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
    """The run in checkpoint-1, whose checkpoint has a LoRA's weights, Adam's state and an EMA."""
    model = dk.load(FORMATS / "lora-1")
    data = dk.source(FORMATS / "cache-1-pictures", resolution=8)
    return dk.fit(
        model, data, steps=3, optimizer={"lr": 0.01}, ema=0.3, cpu=True, progress=False, **options
    )


def train_sharded(**options):
    """The run that is stored in shards-1 and shards-2, which two processes began under FSDP."""
    model = dk.load(FORMATS / "shards-1-model")
    data = dk.source(FORMATS / "cache-1-pictures", resolution=8)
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
    """Fails too if a run's identity is worked out differently, which would refuse users' runs."""
    resumed = train_on(out=shutil.copytree(FORMATS / "checkpoint-1", tmp_path / "run"), resume=True)
    unbroken = train_on()
    assert resumed.timing[0] == json.loads(
        (FORMATS / "checkpoint-1/checkpoints/step-000001/timing.jsonl").read_text()
    )
    assert resumed.history == [pytest.approx(row, rel=1e-3) for row in unbroken.history]
    assert_close(resumed.ema.weights, unbroken.ema.weights, atol=1e-3, rtol=0)


def test_a_stored_run_on_a_stream_goes_on_with_the_samples_that_it_would_have_had(tmp_path):
    """Its checkpoint holds no place in the stream, for which a new run would take four lanes."""
    out = shutil.copytree(FORMATS / "stream-2", tmp_path / "run")
    options = {"batch_size": 3, "optimizer": {"name": "sgd", "lr": 0.1}, "cpu": True}
    for steps in (5, 10):  # the second goes on from a checkpoint that does hold a place
        model = dk.load(FORMATS / "shards-1-model")
        data = dk.source(FORMATS / "stream-2-shards", buffer=4)
        run = dk.fit(model, data, steps=steps, out=out, resume=True, progress=False, **options)
    # Updates 3 to 10, by the release that stored it. The second pass begins at 8.
    released = [2.226050, 1.959370, 1.492280, 2.092528, 1.612443, 2.268756, 1.914567, 1.853860]
    assert [row["loss"] for row in run.history[2:]] == pytest.approx(released, rel=1e-4)


def train_methods(*addons, **options):
    model = dk.load(FORMATS / "methods-1-model")
    data = dk.source(FORMATS / "cache-1-pictures", resolution=8)
    addons = [dk.Sprint(start=1, end=1), *addons]
    return dk.fit(
        model, data, addons=addons, optimizer={"lr": 0.01}, cpu=True, progress=False, **options
    )


def test_a_run_of_format_1_keeps_its_methods_defaults(tmp_path):
    out = shutil.copytree(FORMATS / "methods-1", tmp_path / "run")
    for steps in (2, 3):  # twice, since going on rewrites run.json
        run = train_methods(dk.Sra(block=0, target=1), steps=steps, out=out, resume=True)
    # Its second update, by the release that stored it.
    released = {"loss/denoise": 2.1919599, "loss/sra": 0.2210704}
    assert {key: run.history[1][key] for key in released} == pytest.approx(released, rel=1e-4)


def test_a_checkpoint_of_format_2_takes_its_log_from_its_run(tmp_path):
    resumed = train_methods(
        steps=3, out=shutil.copytree(FORMATS / "run-2", tmp_path / "run"), resume=True
    )
    assert resumed.history == [
        pytest.approx(row, rel=1e-3) for row in train_methods(steps=3).history
    ]


def test_a_stored_run_of_compare_opens_and_goes_on(tmp_path):
    """Its config names the callbacks that compare gives every run, so their paths must stay."""
    assert dk.open_run(FORMATS / "compare-2").history[-1]["frechet_distance"] > 0

    def train(out):
        config = read_config(FORMATS / "compare-2/config.yaml", [f"out={out}", "steps=3"])
        config["callbacks"][1]["encoder"] = nn.AvgPool2d(4)
        return fit_config(config)

    resumed = train(shutil.copytree(FORMATS / "compare-2", tmp_path / "run"))
    unbroken = train(tmp_path / "unbroken")
    assert resumed.timing[:2] == dk.open_run(FORMATS / "compare-2").timing
    for key in ("loss", "frechet_distance"):
        assert resumed.history[-1][key] == pytest.approx(unbroken.history[-1][key], rel=1e-3)


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A copy of the user's modules that own-addon-2 was trained with, on the path."""
    folder = shutil.copytree(FORMATS / "own-addon-2-code", tmp_path / "code")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return folder


def train_own_addon(weight=0.5, transform=None, **options):
    """The run that is stored in own-addon-2, with its modules imported afresh."""
    try:
        addon = importlib.import_module("own_addon").Probe(nn.LeakyReLU(0.2), weight)
        model = dk.load(FORMATS / "shards-1-model")
        data = dk.source(FORMATS / "cache-1-pictures", resolution=8, transform=transform)
        usual = {"steps": 3, "optimizer": {"name": "sgd", "lr": 0.1}, "cpu": True}
        return dk.fit(model, data, addons=[addon], progress=False, **usual | options)
    finally:
        del sys.modules["own_addon"], sys.modules["own_helper"]


@pytest.mark.usefixtures("own_code")
def test_a_stored_run_with_a_users_addon_still_resumes(tmp_path, caplog):
    out = shutil.copytree(FORMATS / "own-addon-2", tmp_path / "run")
    resumed = train_own_addon(out=out, resume=True)
    unbroken = train_own_addon()
    assert resumed.timing[0] == json.loads((FORMATS / "own-addon-2/timing.jsonl").read_text())
    assert resumed.history == [pytest.approx(row, rel=1e-3) for row in unbroken.history]
    heads = [run.settings.addons[0].state_dict() for run in (resumed, unbroken)]
    assert_close(*heads, atol=1e-4, rtol=0)
    assert "addons.0.code since then cannot be seen" in caplog.text


@pytest.mark.usefixtures("own_code")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": 1}, "addons.0.weight was 0.5, and is 1"),
        ({"transform": lambda sample: sample}, "data.0.transform changed"),
        ({"seed": 1}, "seed was 0, and is 1"),
    ],
)
def test_a_stored_run_still_refuses_a_change(change, message, tmp_path):
    out = shutil.copytree(FORMATS / "own-addon-2", tmp_path / "run")
    with pytest.raises(dk.UserError, match=message):
        train_own_addon(out=out, resume=True, **change)


def test_a_stored_run_knows_its_code_once_it_has_resumed(own_code, tmp_path):
    out = shutil.copytree(FORMATS / "own-addon-2", tmp_path / "run")
    train_own_addon(out=out, resume=True, steps=2)

    helper = own_code / "own_helper.py"
    text = helper.read_text()
    helper.write_text(text.replace("square", "abs"))
    with pytest.raises(dk.UserError, match=r"another run: addons\.0\.code changed"):
        train_own_addon(out=out, resume=True)

    helper.write_text("UNRELATED = 1\n" + text.replace(":\n", ':\n    """Explained."""\n'))
    assert train_own_addon(out=out, resume=True).step == 3


def test_a_stored_run_resumes_however_its_layers_print(tmp_path, monkeypatch):
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda self: "as another torch prints it")
    out = shutil.copytree(FORMATS / "checkpoint-1", tmp_path / "run")
    assert train_on(out=out, resume=True).step == 3


def test_a_stopped_run_opens_with_its_saved_code_and_its_snapshots():
    """Its network and its prediction came from a script that is gone."""
    run = FORMATS / "own-code-2"
    with pytest.raises(dk.UserError, match="trust_code"):
        dk.load(run)
    for ema, drawn in [(False, [6.145626, 0.674963]), ({"sigma_rel": 0.08}, [6.081635, 0.698229])]:
        point = dk.load(run, ema=ema, trust_code=True).sample({"num_inference_steps": 2})
        assert point[0].tolist() == pytest.approx(drawn, abs=1e-4)
