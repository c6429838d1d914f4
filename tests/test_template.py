"""An unfinished run keeps no weights beside its checkpoints that it can name or build."""

import shutil

import pytest
import torch
from other_pipelines import build
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.testing import Interrupt
from diffusion_kit.tiny_conditioned import tiny_conditioned
from diffusion_kit.tiny_pipelines import PIPELINES, tiny_clips, tiny_pipeline

FRAMES = {"wan": 5, "hunyuan_video": 5, "ltx": 5, "latte": 3, "wan22": 5}
OPTIONS = {"steps": 2, "batch_size": 1, "optimizer": {"lr": 0.01}, "checkpoint": {"every": 1}}
OPTIONS |= {"resume": True, "cpu": True, "progress": False}
FROZEN = {"dtype": "bf16", "train_only": ["proj_out"]}
sweep = pytest.mark.sweep


def stopped(model, out, frames=None, **options):
    """The weights' files in the template of a run that stops after its first step."""
    dk.fit(model, tiny_clips(2, 16, frames), out=out, callbacks=[Interrupt(1)], **OPTIONS | options)
    return list(out.glob("template/**/*.safetensors"))


def opened(out, frames=None, **options):
    model = dk.load(out / "checkpoints/step-000001", **options)
    prompt = {"num_inference_steps": 2, "height": 32, "width": 32, "num_frames": frames}
    return model.denoiser.state_dict(), model.sample(prompt, output="tensor")


@pytest.mark.parametrize(
    ("family", "loading"),
    [
        ("flux", FROZEN),
        pytest.param("flux", {"from_scratch": True}, marks=sweep),
        pytest.param("flux", {"quantize_text": "int8", "max_length": 8}, marks=sweep),
        pytest.param("wan22", {"expert": "low"}, marks=sweep),
        pytest.param("Chroma", {}, marks=sweep),
        *(pytest.param(name, {}, marks=sweep) for name in PIPELINES),
    ],
    ids=str,
)
def test_a_checkpoint_opens_from_the_base_as_it_does_from_an_export(family, loading, tmp_path):
    make = {"Chroma": build, "wan22": tiny_conditioned}.get(family, tiny_pipeline)
    make(family).save_pretrained(base := tmp_path / "base")
    out, frames = tmp_path / "run", FRAMES.get(family)
    assert not stopped(dk.load(base, **loading), out, frames)
    dtypes = [None, "bf16", "fp16"] if loading == FROZEN else [None]
    early = [opened(out, frames, dtype=dtype) for dtype in dtypes]

    dk.fit(dk.load(base, **loading), tiny_clips(2, 16, frames), out=out, **OPTIONS)
    shutil.rmtree(base)
    for dtype, (weights, pictures) in zip(dtypes, early, strict=True):
        exported_weights, exported_pictures = opened(out, frames, dtype=dtype)
        assert_close(weights, exported_weights, atol=0, rtol=0)
        assert_close(pictures, exported_pictures)  # a kernel's sums follow its weights' addresses


def test_a_base_that_has_changed_is_refused_and_an_edited_one_is_copied(tmp_path):
    (pipeline := tiny_pipeline("flux")).save_pretrained(base := tmp_path / "base")
    named, copied = tmp_path / "named", tmp_path / "copied"
    assert not stopped(dk.load(base, **FROZEN), named)
    edited = dk.load(base)
    edited.pipeline.text_encoder_2.shared.weight.data[-1] += 1
    assert stopped(edited, copied)

    for part, what in [(pipeline.transformer, "frozen weights"), (pipeline.vae, "encoders")]:
        next(part.parameters()).data += 1
        pipeline.save_pretrained(base)
        with pytest.raises(dk.UserError, match=f"Its {what} have changed"):
            dk.load(named)
    shutil.rmtree(base)
    with pytest.raises(dk.UserError, match=r"began from .*point `start`"):
        dk.load(named)
    tables = [model.pipeline.text_encoder_2.shared.weight for model in (dk.load(copied), edited)]
    assert torch.equal(*tables)


@pytest.mark.parametrize("loading", [{}, pytest.param({"lora": {"rank": 2}}, marks=sweep)], ids=str)
def test_a_resume_tells_the_template_where_its_base_has_moved(loading, tmp_path):
    tiny_pipeline("flux").save_pretrained(base := tmp_path / "base")
    stopped(dk.load(base, **loading), out := tmp_path / "run", steps=3)
    before, _ = opened(out)
    base = base.rename(tmp_path / "moved")
    options = OPTIONS | {"steps": 3, "callbacks": [Interrupt(2)]}
    dk.fit(dk.load(base, **loading), tiny_clips(2, 16), out=out, **options)
    assert_close(opened(out)[0], before, atol=0, rtol=0)


def test_a_head_that_the_base_lacks_is_no_change_to_its_encoders(tmp_path):
    tiny_pipeline("qwen_image").save_pretrained(base := tmp_path / "base")
    file = base / "text_encoder/model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "lm_head" not in k}, file)
    assert not stopped(dk.load(base, seed=3), tmp_path / "run")  # the seed draws that head
    assert opened(tmp_path / "run")


@sweep
def test_fsdp_names_its_base_too(tmp_path, quick_ranks):
    tiny_pipeline("flux").save_pretrained(base := tmp_path / "base")
    assert not stopped(dk.load(base, **FROZEN), tmp_path / "run", devices=2, parallel="fsdp")
    assert opened(tmp_path / "run")
