"""Checkpoints and unfinished runs open as the models that a live run had."""

import copy
import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.core.seeds import seeded
from diffusion_kit.models.checkpoints import storage, trained
from diffusion_kit.testing import Adversarial, Interrupt, tiny_dino, tiny_sit, tiny_table
from diffusion_kit.tiny_pipelines import tiny_pipeline

FORMATS = Path(__file__).parent / "formats"
PROMPT = {"num_inference_steps": 2, "seed": 1}
USUAL = dict(
    steps=3,
    batch_size=2,
    optimizer={"lr": 0.01},
    ema=0.5,
    checkpoint={"every": 1},
    cpu=True,
    progress=False,
)


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def weights_of(model):
    return copy.deepcopy(model.denoiser.state_dict())


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


class Capture(dk.Callback):
    """Keeps the raw and the averaged model's weights and samples, by step and `ema`."""

    def __init__(self, prompt=PROMPT, steps=(2,)):
        self.prompt = prompt
        self.steps = steps
        self.seen = {}

    def look(self, model):
        return weights_of(model), model.sample(self.prompt, output="tensor")

    def after_step(self, run):
        if run.step in self.steps:
            for ema in (False, True):
                with run.averaged() if ema else nullcontext():
                    self.seen[run.step, ema] = self.look(run.model)


class Net(nn.Module):
    """A user's network, with a buffer that training moves and a tied weight."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(1)
        self.first = nn.Conv2d(1, 1, 3, padding=1)
        self.second = nn.Conv2d(1, 1, 3, padding=1)
        self.second.weight = self.first.weight

    def forward(self, x, t, condition):
        return self.second(self.first(self.norm(x)))


class Doubled(dk.Family):
    def predict(self, x, t, condition):
        return 2 * super().predict(x, t, condition)


def preset(**options):
    return dk.load("sit-nano", tiny_table(2), depth=3, width=24, heads=2, **options)


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd")
    tiny_pipeline("sd").save_pretrained(folder)
    return folder


def captioned():
    return tiny_table(4, mode="RGB", size=16).add_column("text", list("abcd"))


def case(name, sd):
    """A model, its data, more arguments of `fit`, a prompt, and a maker of arguments of `load`."""
    data, options, prompt, reading = tiny_table(4), {}, PROMPT, dict
    if name == "preset":
        model = preset(prediction="edm")
    elif name == "heads":
        model = tiny_sit()
        addons = [dk.Reg(tiny_dino(), head_width=8), dk.Sprint(start=1, end=1)]
        options = {"addons": [dk.Dispersive(), *addons]}
    elif name == "critic":
        model, options = tiny_sit(), {"objective": Adversarial()}
    elif name == "bf16":
        model, options = tiny_sit(), {"trainable_dtype": "bf16"}
        reading = lambda: {"dtype": "bf16"}  # noqa: E731
    elif name == "family":
        with seeded(0):
            model = Doubled(Net())
        prompt = PROMPT | {"label": 0}
        reading = lambda: {"into": Doubled(Net())}  # noqa: E731
    elif name == "controlnet":
        model = dk.load(sd, controlnet=True)
        table = captioned()
        data = dk.source([row | {"control": row["image"]} for row in table])
        prompt = PROMPT | {"control_image": Image.new("RGB", (16, 16), "red")}
    else:
        model = dk.load(sd, lora={"rank": 2} if name == "lora" else None)
        data = captioned()
    return model, data, options, prompt, reading


@pytest.mark.parametrize(
    "name",
    ["preset", "heads", "critic", "family"]
    + [
        pytest.param(name, marks=pytest.mark.sweep)
        for name in ("bf16", "lora", "controlnet", "pipeline")
    ],
)
def test_a_checkpoint_is_the_model_that_the_run_had(name, sd, tmp_path):
    model, data, options, prompt, reading = case(name, sd)
    capture = Capture(prompt, steps=(2, 3))

    def check(folder, step, ema):
        opened = dk.load(folder, ema=ema, **reading())
        weights, samples = capture.look(opened)
        live_weights, live_samples = capture.seen[step, ema is not False]
        assert_equal(weights, live_weights)
        assert_close(samples, live_samples)  # a product's rounding follows its place in memory

    class Meanwhile(dk.Callback):
        def after_step(self, run):
            if run.step == 3:  # whose own checkpoint is still to come
                check(tmp_path, 2, None)
                check(tmp_path / "checkpoints/step-000002", 2, False)

    dk.fit(model, data, out=tmp_path, callbacks=[capture, Meanwhile()], **USUAL | options)
    assert not torch.allclose(capture.seen[2, True][1], capture.seen[2, False][1], atol=1e-4)
    check(tmp_path / "checkpoints/step-000002", 2, True)
    check(tmp_path, 3, False)


def test_a_checkpoint_exports_and_samples_from_the_command_line(sd, tmp_path):
    class Export(dk.Callback):
        def after_step(self, run):
            if run.step == 1:
                run.model.save(tmp_path / "live.safetensors", "kohya")
                self.picture = run.model.sample({"prompt": "a"} | PROMPT)[0]

    live, out = Export(), tmp_path / "run"
    callbacks = [live, Interrupt(2)]
    dk.fit(dk.load(sd, lora={"rank": 2}), captioned(), out=out, callbacks=callbacks, **USUAL)
    raw = [out / "checkpoints/step-000001", "--ema", "false", "--out"]

    command("export", *raw, tmp_path / "opened.safetensors", "--format", "kohya")
    assert_equal(*(load_file(tmp_path / f"{name}.safetensors") for name in ("opened", "live")))

    prompts = tmp_path / "prompts.json"
    prompts.write_text(json.dumps([{"prompt": "a"} | PROMPT]))
    command("sample", *raw, tmp_path / "pictures", "--prompts", prompts)
    assert np.array_equal(Image.open(tmp_path / "pictures/00000.png"), live.picture)

    command("export", *raw, tmp_path / "folder")
    shutil.rmtree(out)
    assert dk.load(tmp_path / "folder").sample({"prompt": "a"} | PROMPT) == [live.picture]


def test_a_schedule_free_run_opens_with_its_average(tmp_path):
    pytest.importorskip("schedulefree")
    capture = Capture()
    options = USUAL | {"ema": None, "optimizer": {"name": "schedulefree", "lr": 0.01}}
    dk.fit(tiny_sit(), tiny_table(4), out=tmp_path, callbacks=[capture], **options)
    opened = dk.load(tmp_path / "checkpoints/step-000002")
    assert_equal(capture.look(opened), capture.seen[2, True])


@pytest.mark.parametrize(
    "parallel",
    ["fsdp", "ddp", "tensor", "pipeline"],
)
@pytest.mark.sweep  # the stored shards below are the quick case
def test_a_checkpoint_of_two_processes_opens_in_one(parallel, tmp_path):
    options = USUAL | {"steps": 5, "devices": 2, "parallel": parallel, "callbacks": [Interrupt(2)]}
    run = dk.fit(tiny_sit(), tiny_table(4), out=tmp_path, **options)
    assert_equal(weights_of(dk.load(tmp_path, ema=False)), weights_of(run.model))
    with run.averaged():
        assert_equal(weights_of(dk.load(tmp_path)), weights_of(run.model))


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    out, capture = tmp_path_factory.mktemp("stopped"), Capture(steps=(1, 2))
    options = {"addons": [dk.Sprint(start=1, end=1)], "callbacks": [capture, Interrupt(2)]}
    dk.fit(preset(prediction="x"), tiny_table(4), out=out, **USUAL | options)
    return out, capture


@pytest.fixture
def stopped(stopped_run, tmp_path):
    """The folder of a run that was stopped at its second checkpoint, and what it had."""
    out, capture = stopped_run
    return shutil.copytree(out, tmp_path / "run"), capture


def test_a_checkpoint_opens_away_from_its_run(stopped, tmp_path):
    out, capture = stopped
    alone = shutil.move(out / "checkpoints/step-000002", tmp_path / "best")
    shutil.rmtree(out)
    assert_equal(capture.look(dk.load(alone)), capture.seen[2, True])


def test_a_checkpoint_guides_by_its_path(stopped):
    out, _ = stopped
    # At a scale of 0, only the guide draws.
    guided = PROMPT | {"guide": str(out / "checkpoints/step-000001"), "label": 0}
    alone = dk.load(out / "checkpoints/step-000001")
    wanted = alone.sample(PROMPT | {"label": 0, "guidance_scale": 1}, output="tensor")
    model = dk.load(out)
    assert_close(model.sample(guided | {"guidance_scale": 0}, output="tensor"), wanted)
    assert not torch.allclose(model.sample(guided, output="tensor"), wanted, atol=1e-4)


def test_a_checkpoint_keeps_its_model_when_the_run_accepts_another(stopped):
    out, capture = stopped
    later = Capture(steps=(3,))
    options = {"addons": [dk.Sprint(start=1, end=1)], "callbacks": [later, Interrupt(3)]}
    changed = USUAL | options | {"steps": 5, "resume": True, "accept_changes": True}
    dk.fit(preset(prediction="edm"), tiny_table(4), out=out, **changed)
    assert_equal(capture.look(dk.load(out / "checkpoints/step-000002")), capture.seen[2, True])
    assert_equal(later.look(dk.load(out)), later.seen[3, True])


GAIN = 1.0


class Amplified(dk.Prediction):
    def velocity(self, network, x, t):
        return GAIN * network(x, t)


class Amplifier(dk.Addon):
    needed_to_sample = True

    def hooks(self, model):
        yield model.blocks[0].register_forward_hook(lambda block, args, tokens: GAIN * tokens)


@pytest.mark.parametrize("kind", [Amplified, Amplifier])
def test_an_old_checkpoint_is_refused_when_its_code_has_changed(kind, tmp_path, monkeypatch):
    def train(**options):
        own = {"prediction": kind()} if kind is Amplified else {}
        addons = [kind()] if kind is Amplifier else []
        options = USUAL | {"out": tmp_path / "run"} | options
        return dk.fit(preset(**own), tiny_table(4), addons=addons, **options)

    train(steps=1)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    train(steps=2, resume=True, accept_changes=True)

    shutil.rmtree(tmp_path / "run/final")  # so that both are built from their settings
    dk.load(tmp_path / "run/checkpoints/step-000002")
    old = tmp_path / "run/checkpoints/step-000001"
    with pytest.raises(dk.UserError, match=f"was trained with another {kind.__name__}"):
        dk.load(old)

    monkeypatch.undo()
    branch = train(steps=2, resume_from=old, out=tmp_path / "branch")
    raw = dk.load(branch.out, ema=False)
    assert_close(raw.denoiser.state_dict(), branch.model.denoiser.state_dict())


def test_a_checkpoint_follows_a_prediction_that_a_callback_changes(tmp_path):
    class Annealing(dk.Callback):
        def after_step(self, run):
            run.model.prediction.t_min = 0.5**run.step

    options = USUAL | {"steps": 3, "checkpoint": {"every": 1}, "callbacks": [Annealing()]}
    dk.fit(preset(prediction="x"), tiny_table(4), out=tmp_path, **options)
    opened = [dk.load(each) for each in sorted(tmp_path.glob("checkpoints/*"))]
    assert [each.prediction.t_min for each in opened] == [0.5, 0.25, 0.125]


def test_what_an_export_would_lose_of_a_prediction_is_refused_at_the_start(tmp_path):
    model = preset(prediction="edm")
    model.prediction.sampler = "ode"
    with pytest.raises(dk.UserError, match="sampler of this Edm was set from outside"):
        dk.fit(model, tiny_table(4), out=tmp_path, **USUAL)
    assert not list(tmp_path.glob("checkpoints/*"))
    model.prediction.sampler = "__main__.adams"
    with pytest.raises(dk.UserError, match="staticmethod"):
        preset(prediction=model.prediction)


def test_a_half_written_or_damaged_checkpoint_is_passed_over(stopped, caplog):
    out, capture = stopped
    newest = out / "checkpoints/step-000002"
    shutil.copytree(newest, newest.with_name(".step-000003.1.partial"))
    file = newest / "state.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    assert_equal(capture.look(dk.load(out)), capture.seen[1, True])
    assert "step-000002 is damaged" in caplog.text and "This is its step-000001" in caplog.text
    with pytest.raises(dk.UserError, match=r"state\.safetensors is missing or has changed"):
        dk.load(newest)


def test_a_checkpoint_may_be_pruned_while_it_is_read(stopped, tmp_path, monkeypatch):
    out, capture = stopped
    first, second = sorted(out.glob("checkpoints/*"))
    coming = second.rename(tmp_path / "coming")

    def as_the_run_goes_on(folder):
        fault = storage.damage(folder)
        if folder == first:
            coming.rename(second)
            first.rename(coming)
        return fault

    monkeypatch.setattr(trained, "damage", as_the_run_goes_on)
    assert_equal(capture.look(dk.load(out)), capture.seen[2, True])

    coming.rename(first)
    second.rename(coming)
    with pytest.raises(dk.UserError, match="was deleted by its run"):
        dk.load(first)


def test_a_lora_on_a_checkpoint_outlives_it(tmp_path):
    out = tmp_path / "run"
    dk.fit(tiny_sit(), tiny_table(4), out=out, callbacks=[Interrupt(1)], **USUAL)
    model = dk.load(out, lora={"rank": 1})
    model.save(tmp_path / "lora")
    shutil.rmtree(out)
    assert_equal(weights_of(dk.load(tmp_path / "lora")), weights_of(model))


def test_what_cannot_be_opened_says_why(stopped, tmp_path):
    out, _ = stopped
    plain = tmp_path / "plain"
    dk.fit(tiny_sit(), tiny_table(4), out=plain, **USUAL | {"ema": None, "steps": 1})
    alone = shutil.copytree(plain / "checkpoints/step-000001", tmp_path / "alone")
    early = shutil.copytree(out, tmp_path / "early", ignore=shutil.ignore_patterns("step-*"))
    for name, options, message in [
        (out / "checkpoints/step-000009", {}, "keeps: step-000001, step-000002"),
        (out / "template", {}, "does not have the trained weights"),
        (out, {"variant": "fp16"}, "takes no variant"),
        (plain, {"lora": {"init": out / "checkpoints/step-000001"}}, "as the model itself"),
        (early, {}, "no checkpoint or export yet"),
        (alone, {}, "was made in Python.*Open it in its run's folder"),
        (plain, {"ema": True}, "no EMA"),
        (plain / "checkpoints/step-000001", {"ema": True}, "no EMA"),
        (plain / "final", {"ema": False}, "one set of weights"),
        ("sit-nano", {"ema": True}, "Leave it out"),
    ]:
        with pytest.raises(dk.UserError, match=message):
            dk.load(name, **options)


@pytest.mark.parametrize("name", ["checkpoint-1", "methods-1", "shards-1", "shards-2"])
def test_a_stored_checkpoint_opens_as_it_resumes(name, tmp_path):
    look = Capture(PROMPT | {"height": 8, "width": 8}).look  # these have not noted their size

    class Start(dk.Callback):
        def before_fit(self, run):
            with run.averaged():
                self.seen = look(run.model)

    checkpoint = FORMATS / name / "checkpoints/step-000001"
    base = storage.read_facts(checkpoint)["settings"]["model.name"]
    addons = [dk.Sprint(start=1, end=1)] if name == "methods-1" else []
    options = {"addons": addons, "callbacks": [start := Start()], "checkpoint": None, "steps": 2}
    data = dk.source(FORMATS / "cache-1-pictures", resolution=8)
    dk.fit(dk.load(FORMATS / name / base), data, resume_from=checkpoint, **USUAL | options)
    assert_equal(look(dk.load(FORMATS / name)), start.seen)


def test_a_stored_checkpoint_refuses_another_base(tmp_path):
    out = shutil.copytree(FORMATS / "checkpoint-1", tmp_path / "run")
    model = dk.load(FORMATS / "lora-1")
    next(model.denoiser.parameters()).data += 1
    model.save(tmp_path / "lora-1")
    with pytest.raises(dk.UserError, match="no longer gives the frozen weights"):
        dk.load(out)
