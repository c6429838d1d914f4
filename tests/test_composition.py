"""Add-ons work with one another, and with everything else that a run may use."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import compress, product

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.report import check_config
from diffusion_kit.testing import Interrupt, assert_same, tiny_dino, tiny_step, tiny_unet
from diffusion_kit.tiny_pipelines import FAMILIES, tiny_clips, tiny_model, tiny_pipeline

SPRINT = ("sit", "dit", "wan", "ltx")
REG = ("sit", "dit", "sd3")
VIDEO = ("wan", "hunyuan_video", "ltx")
OPTIONS = dict(batch_size=2, optimizer={"name": "sgd", "lr": 0.02}, cpu=True, progress=False)


def families(*quick, others=pytest.mark.slow):
    return pytest.mark.parametrize(
        "family", [pytest.param(f, marks=[others] * (f not in quick)) for f in FAMILIES]
    )


def everything(family):
    """All that the family takes, with each loss reading a routed block."""
    aligned = dict(encoder=tiny_dino(), block=1, head_width=8, max_side=28)
    addons = [dk.Tread(0.5, 1, 1 if family in SPRINT else 2), dk.Repa(**aligned, variant="irepa")]
    addons += [
        dk.Sra(block=1, target=3),
        dk.LayerSync(block=1, target=2),
        dk.Contrastive(),
        dk.Dispersive(block=1),
    ]
    addons += [dk.Sprint(0.5, 2, 2)] if family in SPRINT else []
    return [*addons, dk.Reg(**aligned) if family in REG else dk.Repa(**aligned)]


def data(family):
    return tiny_clips(6, 16, frames=5 if family in VIDEO else None)


def test_every_subset_trains_and_leaves_the_other_terms_alone():
    """An add-on that only adds a loss changes no other term."""
    model, addons, found = tiny_model("sit"), everything("sit"), {}
    for addon in addons:
        addon.setup(model)
    passive = [type(addon) not in (dk.Tread, dk.Sprint, dk.Reg) for addon in addons]
    for chosen in product([False, True], repeat=len(addons)):
        step, some = tiny_step(model), list(compress(addons, chosen))
        with ExitStack() as stack:
            for addon in some:
                stack.enter_context(addon.hooked(model)).before_forward(model, step)
            terms = dk.Denoise().losses(model, step)
            for addon in some:
                terms |= addon.losses(model, step)
        (gradient,) = torch.autograd.grad(sum(terms.values()), model.blocks[0].attn.to_q.weight)
        assert gradient.isfinite().all()
        setting = tuple(
            on for on, only_a_loss in zip(chosen, passive, strict=True) if not only_a_loss
        )
        assert all(
            found.setdefault((setting, name), term.item()) == term.item()
            for name, term in terms.items()
        )
    assert len({value for (_, name), value in found.items() if name == "denoise"}) == 8


@families("sit", "flux", "wan", others=pytest.mark.sweep)
def test_all_at_once_resume_exactly_with_lora_bf16_ema_and_validation(family, tmp_path):
    def train(**more):
        model = dk.load(tiny_model(family), lora={"rank": 2})
        options = OPTIONS | dict(
            steps=4, optimizer={"lr": 0.01}, precision="bf16", ema=0.4, addons=everything(family)
        )
        return dk.fit(model, data(family), **options, **more)

    kept = dict(out=tmp_path, resume=True, gradient_checkpointing=True)
    kept |= dict(validation={"prompts": {"num_inference_steps": 2}, "every": 2})
    train(callbacks=[Interrupt(2)], **kept)
    assert_same(run := train(**kept), train())
    assert not run.skipped and sum(key.startswith("loss/") for key in run.history[-1]) >= 7

    needed = [type(addon) for addon in dk.load(tmp_path).addons]
    assert needed == [
        type(addon) for addon in run.settings.addons if type(addon) in (dk.Sprint, dk.Reg)
    ]
    assert (tmp_path / "final/addons.safetensors").exists() == bool(needed)


def moved(family, **options):
    """How far each weight, heads included, has moved after a few steps."""

    def weights(**options):
        run = dk.fit(
            tiny_model(family), data(family), addons=everything(family), **OPTIONS | options
        )
        return {name: p.detach() for name, p in run.learner.named_parameters()}

    start = weights(steps=1, optimizer={"name": "sgd", "lr": 0})
    return {name: weight - start[name] for name, weight in weights(steps=3, **options).items()}


@families("flux", others=pytest.mark.sweep)
def test_compiled_blocks_have_no_graph_breaks_and_train_alike(family):
    torch.compiler.reset()
    compiled = moved(
        family, compile={"backend": "aot_eager", "fullgraph": True}, gradient_checkpointing=True
    )
    assert_close(compiled, moved(family), atol=2e-6, rtol=1e-3)


@pytest.mark.sweep  # in CI, test_parallel.py trains heads under DDP
@pytest.mark.parametrize("family", ["sit", "flux"])
def test_two_processes_train_the_heads_as_one_does(family):
    one, two = moved(family, accumulate=2), moved(family, devices=2, gradient_checkpointing=True)
    assert all(change.abs().max() > 1e-5 for name, change in one.items() if ".head." in name)
    assert_close(two, one, atol=2e-6, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["tread", "sprint", "repa", "reg", "sra", "layersync", "dispersive"]
)
def test_a_unet_is_refused_before_any_encoder_loads(name):
    with pytest.raises(dk.UserError, match="UNet2DModel has no"):
        dk.fit(tiny_unet(), tiny_clips(2), steps=1, addons=[name])


def test_overlapping_routes_are_refused_by_check():
    with pytest.raises(dk.UserError, match="overlap"):
        list(
            check_config(
                {
                    "model": "sit-nano",
                    "data": "demo:fashion-mnist",
                    "addons": ["tread", "sprint"],
                    "steps": 1,
                }
            )
        )


@pytest.mark.slow
def test_reg_on_the_stock_dit_samples_in_a_new_process_with_no_encoder(tmp_path):
    tiny_dino().save_pretrained(tmp_path / "dino")
    reg, prompt = dk.Reg(tmp_path / "dino", head_width=8), {"label": 1, "num_inference_steps": 3}
    run = dk.fit(
        tiny_pipeline("dit"), tiny_clips(4), steps=3, addons=[reg], out=tmp_path / "run", **OPTIONS
    )
    shutil.rmtree(tmp_path / "dino")
    (tmp_path / "prompts.json").write_text(json.dumps(prompt))
    command = [
        sys.executable,
        "-m",
        "diffusion_kit",
        "sample",
        "run",
        "--prompts=prompts.json",
        "--out=new",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})

    drawn = np.array(Image.open(tmp_path / "new/00000.png"), int)
    assert np.abs(drawn - run.sample(prompt)[0]).max() <= 1
    run.model.addons = []
    assert np.abs(drawn - run.sample(prompt)[0]).max() > 1


@pytest.mark.slow
def test_the_released_dinov2_gives_its_own_features_in_place():
    """Against the stock model behind Pillow's resizing. The features follow a mirrored picture."""
    import transformers

    picture = Image.new("RGB", (64, 32), "skyblue")
    ImageDraw.Draw(picture).ellipse((4, 6, 24, 26), "red")
    pixels = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    (encoder,) = dk.Repa("facebook/dinov2-small").encoders(tiny_model("sit")).values()
    ours, mirrored = encoder(torch.cat([pixels, pixels.flip(-1)]), torch.device("cpu"))

    large = (np.array(picture.resize((224, 112), Image.BICUBIC)) / 255 - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    stock = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    tokens = stock(torch.tensor(large).permute(2, 0, 1)[None].float()).last_hidden_state[0]
    assert ours["patches"].shape == (1, 8, 16, 384)
    assert (
        torch.cosine_similarity(
            torch.cat([ours["summary"][None], ours["patches"].flatten(0, 2)]), tokens
        ).mean()
        > 0.98
    )
    disc = torch.cosine_similarity(mirrored["patches"][0, 4], ours["patches"][0, 4, 3])
    assert disc.argmax() in (11, 12, 13)
