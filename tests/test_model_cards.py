"""Every kind of export has a model card that the Hub's library reads, and whose code runs."""

import json
import os
import re
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from huggingface_hub import ModelCard, constants
from PIL import Image
from torch import nn
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.models.sampling.video import enlarged
from diffusion_kit.testing import (
    Interrupt,
    randomize,
    tiny_dino,
    tiny_sit,
    tiny_step,
    tiny_table,
    tiny_text_encoder,
    tiny_unet,
    tiny_vae,
)
from diffusion_kit.tiny_pipelines import PIPELINES, randomize_lora, tiny_clips, tiny_pipeline

QUIET = {"cpu": True, "progress": False}
ASK = {"label": "light", "num_inference_steps": 2}
COMMIT = "c0ffee" + "0" * 34


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Puts a folder where the Hub's library keeps a download. Nothing goes over the network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def put(folder, name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.move(folder, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
        return name

    return put


def executed(card, folder, **names):
    """The variables that each block of code in `card` leaves, when it is run in `folder`."""
    scopes = []
    here = Path.cwd()
    for code in re.findall(r"^```python\n(.*?)\n```$", card.text, re.DOTALL | re.MULTILINE):
        scopes.append(dict(names))
        os.chdir(folder)
        Image.new("RGB", (16, 16)).save("control.png")
        exec(code.replace("path/to/base", str(here / "local")), scopes[-1])
        os.chdir(here)
    return scopes


def predicted(model):
    step = tiny_step(model)
    if model.needs_control:
        step.control = torch.ones(len(step.noisy), 3, 16, 16)
    return model.forward(step)


class Net(nn.Module):
    def __init__(self, width=1):
        super().__init__()
        self.width = width
        self.layer = nn.Conv2d(width, width, 1)

    def forward(self, x, t, condition):
        return self.layer(x)


class Points(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x, t, condition):
        return super().forward(x)


def altered():
    model = tiny_sit()
    model.blocks[0].ff[1] = nn.ReLU()
    return model


def trained(model, data=None, **options):
    return dk.fit(model, data or tiny_table(4), steps=1, batch_size=2, **options, **QUIET).model


def small(model):
    """So that the card's code, which takes the model's usual size, is quick."""
    model.size = (16, 16)
    model.frames = model.frames and (3 if model.frames < 10 else 5)
    return model


def stock(name, **options):
    return small(dk.load(tiny_pipeline(name), **options))


def on_local_base(name, **options):
    tiny_pipeline(name).save_pretrained("local")
    return small(dk.load("local", **options))


# How to make each kind, and whether diffusers alone can open it.
KINDS = {
    "sit": (tiny_sit, False),
    "sit lora": (lambda: randomize_lora(dk.load(tiny_sit(), lora={"rank": 2})), False),
    "latent": (
        lambda: dk.load("sit-nano", vae=tiny_vae(), text_encoder=tiny_text_encoder(), depth=1),
        False,
    ),
    "prediction": (lambda: tiny_sit(prediction="edm"), False),
    "add-on": (lambda: trained(tiny_sit(depth=4), addons=["sprint"]), False),
    "own network": (lambda: trained(Net()), False),
    "altered network": (altered, False),
    "raw": (lambda: trained(Points(), dk.source(torch.randn(4, 2), raw=True)), False),
    "ddpm": (lambda: dk.load(randomize(tiny_unet())), True),
    "ddpm flow": (lambda: dk.load(randomize(tiny_unet()), prediction="flow"), True),
    "vae": (lambda: dk.load(tiny_pipeline("sd").vae), True),
    "lone denoiser": (lambda: dk.load(tiny_pipeline("flux").transformer), True),
    "controlnet": (lambda: on_local_base("sd", controlnet=True), True),
    "lora of another prediction": (lambda: on_local_base("sd", lora={}, prediction="v"), False),
    "lora on a copy": (lambda: randomize_lora(stock("flux", lora={"rank": 2})), True),
}
for name in PIPELINES:
    KINDS[f"whole {name}"] = (lambda name=name: stock(name), True)
    KINDS[f"lora for {name}"] = (
        lambda name=name: randomize_lora(on_local_base(name, lora={"rank": 2})),
        name not in ("dit", "latte"),
    )
ONLY_IN_SWEEP = {f"{kind} {name}" for kind in ("whole", "lora for") for name in PIPELINES}
ONLY_IN_SWEEP -= {"whole sd", "lora for wan"}


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr("diffusion_kit.models.sampling.defaults._steps", lambda *_: 2)


def assert_is_the_model(scope, model):
    """Whatever a block of code has loaded has the weights of `model`, or predicts as it does."""
    if "controlnet" in scope:
        assert_close(scope["controlnet"].state_dict(), model.denoiser.controlnet.state_dict())
    elif not (model.pipeline or isinstance(model.denoiser, dk.SiT)):
        loaded = dk.load(scope.get("model") or scope.get("pipeline") or scope[model.part])
        assert_close(loaded.denoiser.state_dict(), model.denoiser.state_dict())
    else:
        loaded = scope.get("model") or dk.load(scope["pipeline"])
        assert_close(predicted(loaded), predicted(model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.sweep] * (k in ONLY_IN_SWEEP)) for k in KINDS]
)
def test_the_code_on_each_kind_of_card_loads_that_model(kind, tmp_path, few_steps):
    make, opens_in_diffusers = KINDS[kind]
    model = make()
    folder = model.save("export")
    card = ModelCard.load(folder / "README.md")
    assert str(tmp_path) not in str(card) and "diffusion_kit" in card.data.tags
    assert (card.data.library_name == "diffusers") == opens_in_diffusers
    assert card.data.base_model is None  # the Hub refuses one that is no id

    scopes = executed(card, folder, build_model=altered)
    assert len(scopes) == 1 + opens_in_diffusers
    for scope in scopes:
        assert_is_the_model(scope, model)
    draws = kind not in ("raw", "vae", "lone denoiser")
    assert bool(list(folder.glob("drawn.*"))) == draws


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "merged", "kohya", "comfyui"])
def test_a_lora_names_its_base_on_the_hub_in_each_format(format, hub, few_steps):
    pipeline = tiny_pipeline("sd")
    pipeline.save_pretrained("tiny")
    base = hub("tiny", "someone/tiny-sd")
    model = dk.load(base, lora={"rank": 2})
    data = dk.source(tiny_clips(2, 16), trigger_word="ohwx")
    validation = {"prompts": ["[trigger] | on a *hill*"]}
    dk.fit(model, data, steps=1, optimizer={"lr": 0.1}, validation=validation, out="run", **QUIET)

    is_file = format in ("kohya", "comfyui")
    command = ["export", "run", "--out", "shared/fox.safetensors" if is_file else "shared"]
    result = CliRunner().invoke(main, command + ["--format", format] * bool(format))
    assert result.exit_code == 0, result.output
    card = ModelCard.load("shared/README.md")
    assert card.data.base_model == base and card.data.pipeline_tag == "text-to-image"
    assert card.data["base_model_relation"] == ("finetune" if format == "merged" else "adapter")
    assert card.data["instance_prompt"] == "ohwx" and "'lr': 0.1" in card.text
    widget = {"text": "ohwx | on a *hill*", "output": {"url": "sample-0.png"}}
    assert card.data["widget"] == [widget] and r"| ohwx \| on a \*hill\* |" in card.text
    assert Path("shared/sample-0.png").read_bytes() == Path("run/final/sample-0.png").read_bytes()
    ours, theirs = executed(card, "shared")
    assert_is_the_model(ours, model)
    assert_is_the_model(theirs, model)


def test_the_code_for_one_file_says_what_the_file_cannot(few_steps):
    model = randomize_lora(on_local_base("sd", lora={"rank": 1}, prediction="v"))
    model.distilled = {"guidance_scale": 3.0}
    folder = model.save("shared/fox.safetensors", "kohya").parent
    (scope,) = executed(ModelCard.load(folder / "README.md"), folder)
    assert_is_the_model(scope, model)
    assert scope["model"].scheduler.config.prediction_type == "v_prediction"
    assert scope["model"].distilled == model.distilled


def test_a_card_beside_one_file_overwrites_nothing(caplog):
    model = stock("sd", lora={"rank": 1})
    Path("README.md").write_text("mine")
    Path("cat.md").write_text("mine")
    for name in ("fox", "cat"):
        model.save(f"{name}.safetensors", "kohya", samples={"num_inference_steps": 1})
    assert "(<fox-sample-0.png>)" in ModelCard.load("fox.md").text
    assert Path("fox-sample-0.png").exists() and "cat.md is in the way" in caplog.text
    assert Path("README.md").read_text() == Path("cat.md").read_text() == "mine"


@pytest.mark.parametrize("kind", ["sit", "prediction", "add-on", "sit lora", "own network"])
def test_an_uploaded_export_opens_by_its_id_as_itself(kind, hub):
    model = KINDS[kind][0]()
    name = hub(model.save("export"), "jane/fox")
    assert dk.load(name, trust_code=True).sample(ASK) == model.sample(ASK)


def test_code_that_comes_from_the_hub_needs_trust(hub, tmp_path, monkeypatch):
    name = hub(trained(Net()).save("export"), "jane/fox")
    monkeypatch.setenv("DIFFUSION_KIT_HOME", str(tmp_path / "someone else"))
    with pytest.raises(dk.UserError, match="trust_code"):
        dk.load(name)


def test_a_pipeline_that_the_user_has_read_keeps_its_id(hub):
    diffusers.DDPMPipeline(tiny_unet(), diffusers.DDPMScheduler()).save_pretrained("tiny")
    unet = diffusers.UNet2DModel.from_pretrained("tiny/unet")
    hub("tiny/unet", "someone/unet")
    assert ModelCard.load(dk.load(unet).save("a") / "README.md").data.base_model is None
    unet = diffusers.UNet2DModel.from_pretrained("someone/unet")
    assert ModelCard.load(dk.load(unet).save("b") / "README.md").data.base_model == "someone/unet"


def pictures(folder):
    return [np.array(Image.open(file)) for file in sorted(Path(folder).glob("sample-*.png"))]


def assert_drawn_by_its_weights(folder, *prompts):
    drawn = [np.array(enlarged(each)) for each in dk.load(folder).sample(*prompts)]
    assert np.array_equal(pictures(folder), drawn)


def test_a_card_shows_only_what_its_own_weights_drew():
    options = {"optimizer": {"lr": 0.05}, "ema": 0.5, "checkpoint": {"every": 1}, "out": "run"}
    run = dk.fit(
        tiny_sit(), tiny_table(4), steps=2, validation={"prompts": ASK}, **options, **QUIET
    )
    assert_drawn_by_its_weights("run/final", ASK)
    assert_drawn_by_its_weights(run.model.save("later"), ASK)
    assert not pictures("run/raw") and not pictures(run.model.save("raw", ema=False))
    assert not pictures(run.model.save("none", samples=False))

    early = dk.load("run/checkpoints/step-000001").save("early")
    assert not pictures(early) and "| steps | 1 of 2 |" in (early / "README.md").read_text()
    edited = dk.load("run")
    edited.denoiser.out_proj.bias.data += 1
    assert not pictures(edited.save("edited"))

    Path("prompts.jsonl").write_text(json.dumps(ASK | {"seed": 7}))
    CliRunner().invoke(main, "export run --out asked --prompts prompts.jsonl")
    assert_drawn_by_its_weights("asked", ASK | {"seed": 7})


def test_a_run_with_no_validation_draws_samples_if_it_was_long_enough():
    dk.fit(tiny_sit(), tiny_table(200), steps=2, batch_size=100, out="short", **QUIET)
    dk.fit(tiny_sit(), tiny_table(200), steps=4, batch_size=100, out="long", **QUIET)
    assert not pictures("short/final")
    assert_drawn_by_its_weights("long/final", [{"label": label} for label in (0, 1, 0, 1)])


def test_a_run_that_died_before_its_export_gets_the_same_card():
    def train(**options):
        validation = {"prompts": ASK}
        dk.fit(tiny_sit(), tiny_table(4), steps=2, validation=validation, **options, **QUIET)
        return {file.name: file.read_bytes() for file in Path(options["out"], "final").iterdir()}

    unbroken = train(out="run")
    shutil.rmtree("run/final")
    assert train(out="run", resume=True) == unbroken and "sample-0.png" in unbroken


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "pipeline"])
def test_other_processes_hand_back_the_samples_and_the_rates(parallel, quick_ranks):
    model = tiny_sit(depth=4)
    optimizer = {"rules": [("blocks.3", 0.125)]}
    options = {"optimizer": optimizer, "validation": {"prompts": ASK}, "parallel": parallel}
    dk.fit(model, tiny_table(4), steps=1, batch_size=2, devices=2, out="run", **options, **QUIET)
    assert re.search(r"blocks\.\[0-2\] .* all +0\.0001\nblocks\.3 .* all +0\.125", repr(model))
    assert len(pictures("run/final")) == 1
    assert np.array_equal(pictures(model.save("later")), pictures("run/final"))


def test_a_clip_is_shown_as_a_strip_that_links_to_its_file():
    model = stock("wan")
    folder = model.save("export", samples={"prompt": "a fox", "num_inference_steps": 1})
    card = ModelCard.load(folder / "README.md")
    assert card.data.pipeline_tag == "text-to-video"
    assert card.data["widget"][0]["output"] == {"url": "sample-0.mp4"}
    assert (folder / "sample-0.mp4").read_bytes()[4:8] == b"ftyp" and len(pictures(folder)) == 1


class Notes(dk.Addon):
    def __init__(self, folder, relative, api_key, note, weight=0.25):
        super().__init__()
        self.folder, self.relative, self.api_key = folder, relative, api_key
        self.note, self.weight = note, weight

    def after_update(self, model):
        pass


@pytest.mark.parametrize("prompts", [None, ["a fox in /home/HUSH/a.png", "hf_" + "HUSH" * 8]])
def test_a_card_holds_nothing_private(prompts, tmp_path, monkeypatch, few_steps):
    monkeypatch.setenv("MY_API_KEY", "from-the-HUSH-environment")
    home = tmp_path / "HUSH"
    tiny_pipeline("sd3").save_pretrained(home / "base")
    tiny_dino().save_pretrained("HUSH/dino")
    (home / "photos").mkdir()
    Image.effect_noise((16, 16), 50).convert("RGB").save(home / "photos/HUSH.png")
    (home / "photos/HUSH.txt").write_text("my daughter HUSH")
    notes = Notes(home, "HUSH/new.txt", "HUSH", "with from-the-HUSH-environment")
    dk.fit(
        dk.load("HUSH/base", lora={"rank": 1}),
        "HUSH/photos",
        steps=1,
        addons=[notes, dk.Repa("HUSH/dino", block=0)],
        validation={"prompts": prompts},
        cache=home / "cache",
        out=home / "run",
        **QUIET,
    )
    folder = home / "run/final"
    page = (folder / "README.md").read_text()
    facts = json.loads((folder / "diffusion_kit.json").read_text())
    del facts["base"]  # which `load` needs, and has `~` for the home folder
    assert "HUSH" not in page + json.dumps(facts) and str(tmp_path) not in page
    assert "weight=0.25" in page and pictures(folder)


def test_a_vaes_card_shows_none_of_the_data():
    vae = dk.load(tiny_pipeline("sd").vae.requires_grad_())
    dk.fit(vae, tiny_clips(2, 16), steps=1, objective="decode", validation={}, out="run", **QUIET)
    assert Path("run/samples.png").exists() and not pictures("run/final")


def test_a_stopped_run_and_a_stored_export_say_what_is_known():
    run = dk.fit(tiny_sit(), tiny_table(4), steps=3, callbacks=[Interrupt(2)], **QUIET)
    assert "| steps | 2 of 3 |" in (run.model.save("stopped") / "README.md").read_text()
    stored = dk.load(Path(__file__).parent / "formats/lora-1").save("again")
    assert "No run of it is on record." in ModelCard.load(stored / "README.md").text
