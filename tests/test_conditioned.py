"""Inpainting and image-to-video models train from disk, and diffusers opens what comes out."""

import re
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from click.testing import CliRunner
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from PIL import Image
from safetensors.torch import save_file
from simulated_gpu import simulated_gpu
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.config import fit_config, read_config
from diffusion_kit.core.family import null_condition_for
from diffusion_kit.models.adapters.lora_files import LORA_FILE
from diffusion_kit.models.conditioned.choices import as_chosen
from diffusion_kit.models.files.names import original_names
from diffusion_kit.testing import tiny_step, tiny_video
from diffusion_kit.tiny_conditioned import (
    CONDITIONED,
    assert_draws_alike,
    tiny_conditioned,
    tiny_prompt,
)
from diffusion_kit.tiny_pipelines import randomize_lora, tiny_clips

INPAINTING = ("sd_inpaint", "sdxl_inpaint", "flux_fill")
EXPERTS = ("wan22", "wan22_i2v")
RELEASED_AS = {"ltx_i2v": diffusers.LTXPipeline, "wan22_ti2v": diffusers.WanPipeline}
QUIET = {"cpu": True, "progress": False}


def each(names, in_ci=()):
    marked = [pytest.param(name, marks=[pytest.mark.sweep] * (name not in in_ci)) for name in names]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(name):
    """Write the pipeline `name` as it is released, and give the options that open it."""
    pipeline = tiny_conditioned(name)
    if name not in RELEASED_AS:
        pipeline.save_pretrained("tiny")
        return {"expert": "low"} if name in EXPERTS else {}
    parts = {key: part for key, part in pipeline.components.items() if part is not None}
    settings = {"expand_timesteps": True} if name == "wan22_ti2v" else {}
    RELEASED_AS[name](**parts, **settings).save_pretrained("tiny")
    return {"task": "image_to_video"}


def rows(name):
    return tiny_clips(4, 16, None if name in INPAINTING else 5)


def trained(model):
    return {key: p for key, p in model.denoiser.named_parameters() if p.requires_grad}


def drawn(model, name):
    return model.sample(tiny_prompt(name), output="tensor")


@each(CONDITIONED, in_ci=["wan22_i2v"])
def test_the_recipe_trains_validates_resumes_and_reopens(name):
    options = store(name)
    overrides = ["model.name=tiny", "data.0.resolution=[16, 16]", "data.0.default_caption=a fox"]
    overrides += ["data.0.holdout=0.5", "steps=2", "optimizer.lr=0.1", "checkpoint.every=1"]
    overrides += ["cpu=true", "progress=false", *(f"model.{k}={v}" for k, v in options.items())]
    folder = Path("pictures" if name in INPAINTING else "clips")
    folder.mkdir()
    for number in range(4):
        if name in INPAINTING:
            Image.effect_noise((16, 16), 50).convert("RGB").save(folder / f"{number}.png")
        else:
            (folder / f"{number}.mp4").write_bytes(tiny_video(30 + number).getvalue())
    overrides += [] if name in INPAINTING else ["data.0.frames=5"]
    Image.effect_noise((24, 16), 50).save("start.png")
    prompt = {"prompt": "a fox", "num_inference_steps": 2}
    prompt |= {"references": "start.png"} if name != "wan22" else {}
    prompt |= {"mask_image": "start.png"} if name in INPAINTING else {}

    run = fit_config(
        read_config(Path(name), [*overrides, f"validation.prompts=[{prompt}]", "out=run"])
    )
    assert not run.skipped and not Path("run/final/base").exists()
    assert any(key.startswith("held_out") for key in run.history[-1])
    assert all(p.any() for key, p in trained(run.model).items() if "to_v.lora_B" in key)
    assert dk.load("run").sample(prompt) == run.sample(prompt)

    midway = "resume_from=run/checkpoints/step-000001"
    branch = fit_config(read_config(Path("run/config.yaml"), ["out=branch", midway]))
    assert_close(trained(branch.model), trained(run.model), atol=0, rtol=0)


@each(CONDITIONED, in_ci=["wan_i2v"])
def test_the_recipe_has_an_estimate(name):
    store(name)
    options = ["model.name=tiny", "data.0.resolution=[16, 16]", "--memory"]
    options += [] if name in INPAINTING else ["data.0.frames=5"]
    result = CliRunner().invoke(main, ["check", name, *options])
    assert result.exit_code == 0, result.output


@each(CONDITIONED, in_ci=["flux_fill", "wan_i2v", "hunyuan_video_i2v"])
def test_the_cache_changes_nothing_and_the_stock_pipeline_takes_the_lora(name):
    options = store(name) | {"lora": {"rank": 2, "alpha": 7}}
    settings = {"steps": 2, "batch_size": 2, "optimizer": {"lr": 0.03}} | QUIET
    plain = dk.fit(dk.load("tiny", **options), rows(name), **settings)
    cached = dk.fit(dk.load("tiny", **options), rows(name), cache="cache", **settings)
    losses = [[row["loss"] for row in run.history] for run in (plain, cached)]
    assert_close(*losses)

    stock = tiny_conditioned(name)
    with pytest.raises(AssertionError):
        assert_draws_alike(cached.model, stock, tiny_prompt(name))
    place = {"load_into_transformer_2": True} if name in EXPERTS else {}
    stock.load_lora_weights(cached.model.save("lora"), weight_name=LORA_FILE, **place)
    assert_draws_alike(cached.model, stock, tiny_prompt(name))


@each(CONDITIONED)
def test_a_full_fine_tune_opens_in_diffusers_and_from_a_checkpoint(name):
    model = dk.load("tiny", **store(name))
    settings = {"steps": 2, "optimizer": {"lr": 0.01}, "checkpoint": {"every": 1}} | QUIET
    run = dk.fit(model, rows(name), out="run", **settings)
    stock = diffusers.DiffusionPipeline.from_pretrained("run/final")
    stock.set_progress_bar_config(disable=True)
    assert_draws_alike(run.model, stock, tiny_prompt(name))
    assert_close(drawn(dk.load("run/checkpoints/step-000002"), name), drawn(run.model, name))


@each(list(CONDITIONED)[2:], in_ci=["flux_fill", "ltx_i2v", "wan22_ti2v", "hunyuan_video_i2v"])
def test_tread_gives_a_kept_token_what_it_has_with_the_others_masked(name, monkeypatch):
    """A token's position, time and modulation must follow it onto the route."""
    model = dk.load(tiny_conditioned(name))
    model = as_chosen(model, expert="high") if name in EXPERTS else model
    model.denoiser.train()
    step = tiny_step(model, 2, (16, 16) if name in INPAINTING else (9, 32, 32))
    outputs = []
    model.blocks[1].register_forward_hook(lambda _, args, output: outputs.append(output))
    with dk.Tread(start=1, end=1).attach(model):
        model.forward(step)
    kept, count = step.kept[1], step.token_count
    assert kept.shape[1] < count and not torch.equal(*kept)
    seen = torch.zeros(2, count, dtype=torch.bool).scatter(1, kept, True)

    attend = torch.nn.functional.scaled_dot_product_attention

    def among_kept(query, key, value, attn_mask=None, **options):
        text = key.shape[2] - count
        if query.shape[2] == key.shape[2] and text >= 0:  # self-attention, or joint
            sides = (text, 0) if name == "flux_fill" else (0, text)
            mask = torch.nn.functional.pad(seen, sides, value=True)[:, None, None]
            attn_mask = mask if attn_mask is None else attn_mask & mask
        return attend(query, key, value, attn_mask=attn_mask, **options)

    def switch(function):
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", function)

    model.blocks[1].register_forward_pre_hook(lambda *_: switch(among_kept))
    model.blocks[1].register_forward_hook(lambda *_: switch(attend))
    model.forward(step.copy())
    routed, masked = (out if torch.is_tensor(out) else out[model.tokens_out] for out in outputs)
    assert_close(routed.flatten(0, 1), masked[seen], atol=1e-4, rtol=1e-4)


def test_a_teachers_unguided_pass_sees_a_black_picture_as_in_sampling():
    model = dk.load(tiny_conditioned("hunyuan_video_i2v"))
    batch = dk.Batch.of([dk.source(rows("hunyuan_video_i2v"))[0]])
    step = dk.Denoise().prepare(model, batch, torch.Generator())
    black = replace(step.references, pixels=[torch.full_like(step.references.pixels[0], -1)])
    assert_close(null_condition_for(model, step), model.condition_with([""], [None], black))


def test_the_cache_key_follows_how_the_text_encoder_is_shown_pictures():
    model = dk.load(tiny_conditioned("hunyuan_video_i2v"))
    before = model.text_encoder.identity
    model.pipeline.image_processor.image_mean = [0.1, 0.2, 0.3]
    assert model.text_encoder.identity != before


def two_loras():
    store("wan22")
    for expert, rank in [("high", 2), ("low", 3)]:
        randomize_lora(dk.load("tiny", expert=expert, lora={"rank": rank, "alpha": 7})).save(expert)
    stock = tiny_conditioned("wan22")
    stock.load_lora_weights("high", "high", weight_name=LORA_FILE)
    stock.load_lora_weights("low", "low", weight_name=LORA_FILE, load_into_transformer_2=True)
    return stock


def test_two_runs_sample_together():
    stock, prompt = two_loras(), tiny_prompt("wan22")
    both = dk.load("low", other_lora="high")
    assert_draws_alike(both, stock, prompt)
    assert_draws_alike(dk.load("high", other_lora="low"), stock, prompt)
    with pytest.raises(dk.UserError, match="this model's own"):
        dk.load("low", other_lora="low")


@pytest.mark.sweep
def test_both_loras_survive_exports_and_further_training():
    stock, prompt = two_loras(), tiny_prompt("wan22")
    both = dk.load("tiny", expert="low", lora={"init": "low"}, other_lora="high")
    assert_draws_alike(both, stock, prompt)
    assert_draws_alike(dk.load(both.save("again")), stock, prompt)
    merged = dk.load(both.save("merged", format="merged"))
    assert merged.time_range == both.time_range
    assert_draws_alike(merged, stock, prompt)
    assert torch.equal(
        drawn(dk.load("again", other_lora=False), "wan22"), drawn(dk.load("low"), "wan22")
    )


@each(CONDITIONED)
def test_a_lora_for_comfyui_reads_back_and_the_cards_code_names_the_choices(name):
    options = store(name)
    model = randomize_lora(dk.load("tiny", lora={"rank": 2}, **options))
    model.save("lora")
    command = ["export", "lora", "--format=comfyui", "--out=one.safetensors"]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    again = dk.load("tiny", lora={"init": "one.safetensors"}, **options)
    assert_close(drawn(again, name), drawn(model, name), atol=1e-4, rtol=0)
    (card,) = Path().glob("one*.md")
    (line,) = re.findall(r"dk\.load\(.*", card.read_text())
    assert all(f"{key}={value!r}" in line for key, value in options.items())
    assert ("'references'" in card.read_text()) == model.needs_references


@pytest.mark.sweep
def test_single_files_give_each_expert_and_wans_picture_layers_their_weights():
    for name, part, options in [
        ("wan22", "transformer_2", {"expert": "low"}),
        ("wan22", "transformer_2", {"expert": "high"}),
        ("wan_i2v", "transformer", {}),
    ]:
        tiny_conditioned(name).save_pretrained(name)
        stock = tiny_conditioned(name)
        weights = getattr(stock, part).state_dict()
        for weight in weights.values():
            weight.mul_(0.9)
        stacks = original_names(getattr(stock, part), weights)
        original = {key: weights[stack.parts[0]] for key, stack in stacks.items()}
        assert_close(convert_wan_transformer_to_diffusers(dict(original)), dict(weights))
        save_file(original, "file.safetensors")
        model = dk.load(name, from_files={part: "file.safetensors"}, **options)
        assert_draws_alike(model, stock, tiny_prompt(name))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulation needs a machine with no GPU")
@each(CONDITIONED)
def test_on_a_simulated_card_the_other_expert_stays_on_the_host(name):
    model = dk.load("tiny", lora={"rank": 2}, **store(name))
    expected = drawn(model, name)
    with simulated_gpu() as gpu:
        assert_close(drawn(model.to("cuda"), name), expected, atol=1e-4, rtol=0)
        dk.fit(model, rows(name), steps=1, batch_size=2, workers=0, progress=False)
        if name in EXPERTS:
            assert not any(map(gpu.holds, model.experts.other.parameters()))


class Steps(dk.Addon):
    """Keeps the steps of a run, with their pixels."""

    needs_pixels = True

    def __init__(self):
        super().__init__()
        self.seen = []

    def before_forward(self, model, step):
        self.seen.append(step)


def test_the_datas_mask_is_flipped_with_its_picture():
    half = Image.new("L", (16, 16))
    half.paste(255, (0, 0, 8, 16))
    for folder in map(Path, ["photos", "holes"]):
        folder.mkdir()
        half.save(folder / "a.png")
    data = dk.source("photos", columns={"inpaint_mask": "../holes"}, flip=True, default_caption="a")
    steps = Steps()
    dk.fit(
        tiny_conditioned("sd_inpaint"),
        data,
        addons=[steps],
        steps=6,
        batch_size=1,
        cache="cache",
        **QUIET,
    )
    for step in steps.seen:
        assert torch.equal(step.references.mask, (step.batch.pixels[:, :1] > 0).float())
    assert {step.references.mask[0, 0, 0, 0].item() for step in steps.seen} == {0, 1}


@each(["ltx_i2v", "hunyuan_video_i2v"])
def test_a_cached_first_frame_is_that_of_the_flipped_clip(name):
    data = dk.source(rows(name), flip=True)
    steps = Steps()
    run = dk.fit(
        tiny_conditioned(name), data, addons=[steps], steps=4, batch_size=2, cache="cache", **QUIET
    )
    for step in steps.seen:
        assert "first_frame" in step.batch.encoded
        assert_close(step.references.latents[0], run.model.encode(step.batch.pixels[:, :, :1]))


@each(["flux_fill", "wan22_i2v"])
def test_two_processes_train_as_one_does(name):
    options = store(name) | {"lora": {"rank": 2}}
    settings = {"steps": 2, "batch_size": 1, "optimizer": {"lr": 0.01}, "cache": "cache"} | QUIET
    one = dk.fit(dk.load("tiny", **options), rows(name), accumulate=2, **settings)
    two = dk.fit(dk.load("tiny", **options), rows(name), devices=2, **settings)
    assert_close(trained(two.model), trained(one.model), atol=1e-4, rtol=0)
