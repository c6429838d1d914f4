"""Each family's recipe trains its tiny pipeline from disk, and diffusers opens what comes out."""

from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline
from PIL import Image
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.config import fit_config, read_config
from diffusion_kit.core.io.recipes import RECIPES
from diffusion_kit.estimate import estimate
from diffusion_kit.testing import tiny_dino, tiny_step, tiny_unet, tiny_video
from diffusion_kit.tiny_conditioned import CONDITIONED
from diffusion_kit.tiny_pipelines import (
    EDITORS,
    PIPELINES,
    randomize_lora,
    tiny_clips,
    tiny_pipeline,
)

FRAMES = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3}


def each(names):
    marked = [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("sdxl", "flux", "wan")))
        for name in names
    ]
    return pytest.mark.parametrize("name", marked)


def predicted(model):
    return model.forward(tiny_step(model))


def test_every_family_has_a_recipe():
    assert set(RECIPES) == {
        *PIPELINES,
        *EDITORS,
        "flux2_edit",
        *CONDITIONED,
        "ddpm",
        "unet",
        "nano",
        "flowers",
        "speedrun",
        "controlnet",
        "decoder",
    }


@pytest.mark.parametrize(
    "name", sorted(RECIPES.keys() - {"ddpm", "unet", "nano", "flowers"})
)  # those are for a CPU
def test_a_recipe_for_a_gpu_computes_in_bf16_and_tf32(name):
    config = read_config(Path(name))
    assert (config["precision"], config["tf32"]) == ("bf16", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["controlnet", "decoder"])
def test_the_other_recipes_train_and_validate(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_pipeline("sd").save_pretrained("tiny")
    for folder in map(Path, ["pictures", "controls"]):
        folder.mkdir()
        for number in range(4):
            Image.effect_noise((16, 16), 50).convert("RGB").save(folder / f"{number}.png")
    overrides = [
        "data.0.resolution=16",
        "data.0.default_caption=a fox",
        "data.0.holdout=0.5",
        "steps=2",
        "out=run",
    ]
    overrides += [f"model.name=tiny{'/vae' * (name == 'decoder')}", "cpu=true", "progress=false"]
    if name == "decoder":
        tiny_dino().save_pretrained("network")
        overrides += ["objective.perceptual_network=network", "objective.critic_width=4"]
    run = fit_config(read_config(Path(name), overrides))
    assert (
        any(key.startswith("held_out") for key in run.history[-1])
        and Path("run/samples.png").exists()
    )
    assert type(dk.load("run")) is type(run.model)
    assert CliRunner().invoke(main, ["check", "run/config.yaml", "--memory"]).exit_code == 0


@each(["ddpm", *PIPELINES])
def test_the_recipe_trains_on_stills_and_clips(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (
        DDPMPipeline(tiny_unet(), DDPMScheduler()) if name == "ddpm" else tiny_pipeline(name)
    ).save_pretrained("tiny")
    (
        folder := Path("clips" if name in FRAMES else "pictures") / ("0" if name == "dit" else "")
    ).mkdir(parents=True)
    Image.effect_noise((16, 16), 50).convert("RGB").save(folder / "still.png")
    overrides = [
        "model.name=tiny",
        "data.0.resolution=[16, 16]",
        "data.0.default_caption=a fox",
        "progress=false",
    ]
    overrides += [
        "steps=2",
        "validation.prompts=[{num_inference_steps: 2}]",
        "optimizer.lr=0.1",
        "out=run",
    ]
    if name in FRAMES:
        (folder / "clip.mp4").write_bytes(tiny_video(30).getvalue())
        overrides += [f"data.0.frames={FRAMES[name]}"]
    if name == "dit":
        overrides += ["data.0.layout=classes"]
    run = fit_config(read_config(Path(name), [*overrides, "cpu=true"]))

    assert (
        len(run.data.shapes) == 1 + (name in FRAMES)
        and not run.skipped
        and not Path("run/final/base").exists()
    )
    assert all(p.any() for key, p in run.model.denoiser.named_parameters() if "to_v.lora_B" in key)
    prompt = {"num_inference_steps": 2}
    assert dk.load("run").sample(prompt) == run.sample(prompt)
    assert all(group["fused"] for group in run.optimizer.param_groups)


def test_the_unet_recipe_trains_from_a_config_alone_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_unet().save_config("tiny")
    Path("pictures").mkdir()
    Image.effect_noise((8, 8), 50).convert("RGB").save("pictures/still.png")
    overrides = ["model.name=tiny", "data.0.resolution=[8, 8]", "steps=4", "checkpoint.every=2"]
    overrides += ["validation.prompts=[{num_inference_steps: 2}]", "cpu=true", "progress=false"]

    run = fit_config(read_config(Path("unet"), [*overrides, "out=run"]))
    with run.averaged():
        assert_close(
            DDPMPipeline.from_pretrained("run/final").unet.state_dict(),
            run.model.denoiser.state_dict(),
        )

    midway = "run/checkpoints/step-000002"
    branch = fit_config(
        read_config(Path("run/config.yaml"), ["out=branch", f"resume_from={midway}"])
    )
    assert_close(
        branch.model.denoiser.state_dict(), run.model.denoiser.state_dict(), atol=0, rtol=0
    )
    assert dk.load(midway).size == (8, 8)
    with pytest.raises(dk.UserError, match=r"A checkpoint takes no .?from_scratch"):
        dk.load(midway, from_scratch=True)


@each(PIPELINES)
def test_a_longer_caption_in_the_batch_changes_nothing(name):
    step = tiny_step(model := dk.load(tiny_pipeline(name)), count=2)
    both = model.predict(step.noisy, step.t, model.condition(["fox", "a big red cat " * 9], [0, 1]))
    alone = model.predict(step.noisy[:1], step.t[:1], model.condition(["fox"], [0]))
    assert_close(both[:1], alone, atol=1e-4, rtol=1e-4)


@each(PIPELINES)
def test_a_full_fine_tune_opens_in_diffusers(name, tmp_path):
    data = tiny_clips(2, 16, FRAMES.get(name))
    run = dk.fit(
        tiny_pipeline(name),
        data,
        steps=1,
        optimizer={"lr": 0.01},
        out=tmp_path,
        cpu=True,
        progress=False,
    )
    stock = dk.load(DiffusionPipeline.from_pretrained(tmp_path / "final"))
    assert_close(predicted(stock), predicted(run.model))
    assert not torch.allclose(predicted(stock), predicted(dk.load(tiny_pipeline(name))), atol=1e-3)


@each([name for name in PIPELINES if name not in ("dit", "latte")])
@pytest.mark.parametrize("dora", [False, True])
def test_the_stock_loader_gives_a_lora_its_trained_strength(name, dora, tmp_path):
    lora = {
        "rank": 2,
        "alpha": 7,
        "rules": [{"match": "to_v", "rank": 3, "alpha": 1}],
        "dora": dora,
    }
    model, stock = randomize_lora(dk.load(tiny_pipeline(name), lora=lora)), tiny_pipeline(name)
    assert not torch.allclose(predicted(dk.load(stock)), predicted(model), atol=1e-3)
    stock.load_lora_weights(model.save(tmp_path), weight_name="pytorch_lora_weights.safetensors")
    assert_close(predicted(dk.load(stock)), predicted(model), atol=1e-5, rtol=1e-5)


def test_a_lora_is_exported_from_the_shell_and_trained_further(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = randomize_lora(dk.load(tiny_pipeline("wan"), lora={"rank": 2, "alpha": 8}))
    model.save("run")
    for kind, out in [("kohya", "fox.safetensors"), ("merged", "merged")]:
        codes = [
            CliRunner()
            .invoke(main, ["export", "run", f"--format={kind}", f"--out={out}"])
            .exit_code
            for _ in "12"
        ]
        assert codes == [0, 2]  # nothing is overwritten
    merged = dk.load(DiffusionPipeline.from_pretrained("merged"))
    assert_close(predicted(merged), predicted(model), atol=1e-4, rtol=1e-4)

    further = dk.load("run/base", lora={"init": "fox.safetensors"})
    dk.fit(
        further,
        tiny_clips(2),
        steps=1,
        optimizer={"lr": 0.01},
        out="further",
        cpu=True,
        progress=False,
    )
    assert torch.equal(predicted(dk.load("further")), predicted(further))
    assert not torch.allclose(predicted(further), predicted(model), atol=1e-3)


def test_a_config_for_a_launcher_can_be_checked_and_cached(tmp_path):
    (config := tmp_path / "run.yaml").write_text(
        "{model: sit-nano, data: 'demo:fashion-mnist', steps: 1, cache: cache, "
        "parallel: {name: fsdp, shards: 2}}"
    )
    said = [
        CliRunner().invoke(main, [*command.split(), str(config)])
        for command in ("check", "cache", "check --memory")
    ]
    assert [result.exit_code for result in said] == [0, 0, 0] and "this is for 2" in said[0].output
    whole, halved = (
        estimate(read_config(config, more))["trained weights"] for more in (["parallel=ddp"], [])
    )
    assert halved == whole / 2


def test_check_estimates_memory_with_no_data():
    said = CliRunner().invoke(main, ["check", "speedrun", "model.vae=null", "--memory"]).output
    gigabytes = sum(float(line.split()[-2]) for line in said.splitlines()[:5])
    assert gigabytes == pytest.approx(
        0.130 * 20, rel=0.01
    )  # SiT-B's weights, gradients, two moments and EMA


@pytest.mark.slow
def test_an_fp8_base_trains_in_two_processes_as_in_one(quick_ranks):
    def losses(**options):
        model = dk.load(tiny_pipeline("flux"), lora={"rank": 2}, dtype="fp8")
        sgd = {"name": "sgd", "lr": 0.5}
        run = dk.fit(
            model,
            tiny_clips(4),
            steps=3,
            batch_size=2,
            optimizer=sgd,
            cpu=True,
            progress=False,
            **options,
        )
        return [row["loss"] for row in run.history]

    assert losses(devices=2) == pytest.approx(losses(accumulate=2), rel=2e-3)


def test_a_changed_alpha_is_another_run(tmp_path):
    def train(alpha):
        model = dk.load(
            tiny_pipeline("sd"), lora={"rank": 2, "rules": [{"match": "to_q", "alpha": alpha}]}
        )
        dk.fit(model, tiny_clips(2), steps=1, out=tmp_path, resume=True, cpu=True, progress=False)

    train(2)
    with pytest.raises(dk.UserError, match="strength changed"):
        train(64)
