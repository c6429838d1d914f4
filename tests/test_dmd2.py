"""DMD2 on every family, in stock diffusers, and with the settings that save memory."""

import copy

import diffusers
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.objectives.dmd2 import Dmd2
from diffusion_kit.testing import (
    Interrupt,
    assert_same,
    tiny_sit,
    tiny_step,
    tiny_table,
    tiny_unet,
)
from diffusion_kit.tiny_pipelines import PIPELINES, tiny_clips, tiny_pipeline

FRAMES = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3}
ADAM = {"lr": 0.01, "eps": 1e-3}
EXACT = {"atol": 0, "rtol": 0}


def train(model, data=None, steps=3, dmd2=(), **options):
    settings = {"critic_updates": 1, "critic_optimizer": ADAM, "num_inference_steps": 3}
    objective = Dmd2(**settings | dict(dmd2))
    usual = dict(objective=objective, optimizer=ADAM, batch_size=2, cpu=True, progress=False)
    return dk.fit(model, data or tiny_table(4), steps=steps, **usual | options)


def watch_times(denoiser, only_trained=False):
    """The times that `denoiser` is called at from now on, as it gets them."""
    seen = []

    def note(module, args, kwargs):
        if module is denoiser and (torch.is_grad_enabled() or not only_trained):
            time = kwargs["timestep"] if "timestep" in kwargs else args[1]
            seen.append(time.flatten()[0].item())

    denoiser.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def each(names, usual):
    sweep = [pytest.mark.sweep]
    return [pytest.param(name, marks=sweep * (name not in usual)) for name in names]


@pytest.mark.parametrize("name", each(PIPELINES, ["sdxl", "wan"]))
def test_a_lora_samples_at_the_times_it_trained_at_here_and_in_diffusers(name, tmp_path):
    tiny_pipeline(name).save_pretrained(tmp_path / "base")
    model = dk.load(tmp_path / "base", lora={"rank": 2})
    trained = watch_times(model.denoiser, only_trained=True)
    frames = FRAMES.get(name)
    side = 32 if name == "ltx" else 16  # the least that its stock pipeline takes
    data = tiny_clips(2, side, frames)
    run = train(model, data, out=tmp_path / "run", gradient_checkpointing=True)
    assert len(set(trained)) == 3
    assert all(row["loss/match"] > 0 and row["loss/gan"] > 0 for row in run.history)

    reopened = dk.load(run.out)
    sampled = watch_times(reopened.denoiser)
    prompt = {"label": 1} if name == "dit" else {"prompt": "fox"}
    assert_close(reopened.sample(prompt, output="tensor"), model.sample(prompt, output="tensor"))
    assert sampled == trained

    reopened.save(tmp_path / "merged", format="merged")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "merged")
    beside_lora = type(pipeline.scheduler).from_pretrained(run.out / "final", subfolder="scheduler")
    assert beside_lora.to_json_string() == pipeline.scheduler.to_json_string()

    stock = watch_times(getattr(pipeline, model.part))
    call = {"class_labels": [1]} if name == "dit" else prompt | {"height": side, "width": side}
    if frames:
        call["video_length" if name == "latte" else "num_frames"] = frames
    unguided = 0 if name == "z_image" else 1
    pipeline(**call, num_inference_steps=3, guidance_scale=unguided)
    assert stock == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize("name", each(["sd", "sd3"], ["sd3"]))
def test_a_stock_pipeline_draws_the_students_picture(name, tmp_path):
    run = train(dk.load(tiny_pipeline(name)), tiny_clips(2, 16), steps=1, out=tmp_path)
    ours = run.model.sample({"prompt": "fox", "seed": 5}, output="tensor")

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "final")
    torch.manual_seed(5)  # some pipelines give their scheduler no generator
    options = dict(num_inference_steps=3, guidance_scale=1, height=16, width=16, output_type="pt")
    theirs = pipeline("fox", **options).images
    assert_close(ours.clamp(-1, 1), 2 * theirs - 1, atol=1e-3, rtol=0)


class Plain(nn.Module):
    """A network with no list of blocks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(1, 4, 3, padding=1)
        self.time = nn.Linear(1, 4)
        self.last = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, x, t, condition):
        return self.last(self.first(x).tanh() + self.time(t[:, None])[..., None, None])


def test_the_gan_head_refuses_a_layer_that_never_sees_the_picture():
    with pytest.raises(dk.UserError, match="Block 1 does not see the picture"):
        train(dk.load(Plain()))
    assert train(dk.load(Plain()), dmd2={"gan_block": 0}).history[-1]["loss/gan"] > 0


OTHERS = {
    "edm": lambda: tiny_sit(prediction="edm"),
    "x": lambda: tiny_sit(prediction="x"),
    "v": lambda: tiny_sit(prediction="v"),
    "unet": lambda: dk.load(tiny_unet(in_channels=1, out_channels=1)),
    "some layers": lambda: tiny_sit(train_only=["blocks.1", "out_proj"]),
    "mixture": lambda: tiny_sit(mixture=2),
}


@pytest.mark.parametrize("name", each(OTHERS, ["edm"]))
def test_the_student_trains_on_the_very_pictures_that_it_samples(name):
    model = OTHERS[name]()
    objective = train(model, steps=1).settings.objective
    label = 0 if model.classes else None
    sampled = model.sample({"label": label, "seed": 5}, output="tensor")

    generator = torch.Generator().manual_seed(5)
    step = tiny_step(model, count=1, shape=(8, 8))
    step = step.copy(noise=torch.randn(sampled.shape, generator=generator), generator=generator)
    generated = objective.generate(model, step, index=2)
    assert (generated - sampled).norm() < 1e-4 * sampled.norm()


def test_as_a_lora_all_three_models_read_one_base():
    model = tiny_sit(lora={"rank": 2})
    frozen = {p.data_ptr() for p in model.denoiser.parameters() if not p.requires_grad}
    networks = set()

    def note(module, args):
        if type(module) is type(model.denoiser):
            networks.add(module)

    with nn.modules.module.register_module_forward_pre_hook(note):
        run = train(model, steps=1)
    assert len(networks) > 2
    for network in networks:
        assert {
            p.data_ptr() for name, p in network.named_parameters() if "lora" not in name
        } == frozen
    assert all("lora" in name for name in run.settings.objective.get_extra_state())


@pytest.mark.parametrize("lora", each([None, {"rank": 2}], [{"rank": 2}]))
@pytest.mark.parametrize(
    "saving",
    [
        {"gradient_checkpointing": True},
        {"dmd2": {"critic_optimizer": ADAM | {"offload": True}}},
    ],
)
def test_saving_memory_changes_no_weight(lora, saving):
    plain, saved = train(tiny_sit(lora=lora)), train(tiny_sit(lora=lora), **saving)
    assert_close(saved.learner.state_dict(), plain.learner.state_dict())


def test_under_autocast_the_passes_with_no_gradient_do_not_cut_off_the_last():
    model, objective = tiny_sit(), Dmd2()
    objective.setup(model)
    with torch.autocast("cpu", torch.bfloat16):
        step = objective.prepare(model, tiny_step(model).batch, torch.Generator())
        terms = objective.losses(model, step, index=2)
    sum(terms.values()).backward()
    assert all(p.grad is not None for p in model.denoiser.parameters())


def test_a_run_resumes_between_the_students_turns_with_the_same_teacher(tmp_path):
    model = tiny_sit()
    options = dict(steps=4, dmd2={"critic_updates": 3}, ema=0.5)
    train(model, out=tmp_path, callbacks=[Interrupt(2)], **options)
    assert_same(train(model, out=tmp_path, resume=True, **options), train(tiny_sit(), **options))


def test_a_branch_learns_from_its_trunk_and_a_second_stage_keeps_that_teacher(tmp_path):
    trunk = train(tiny_sit(), steps=1, objective="denoise", out=tmp_path / "trunk")
    teacher = copy.deepcopy(dict(trunk.model.denoiser.named_parameters()))
    no_gan = {"gan_weight": 0}
    first = train(tiny_sit(), steps=2, dmd2=no_gan, resume_from=trunk.out, out=tmp_path / "first")
    second = train(tiny_sit(), steps=3, resume_from=first.out)
    for run in (first, second):
        assert_close(run.settings.objective.get_extra_state(), teacher, **EXACT)


def test_the_critic_has_the_runs_optimizer_unless_it_is_given_one():
    same = train(tiny_sit(), steps=1, dmd2={"critic_optimizer": None})
    assert_same(same, train(tiny_sit(), steps=1))
