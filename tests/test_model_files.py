"""Files in the original layouts. diffusers' converters and ComfyUI's rules are the judges."""

import copy
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner
from diffusers import AutoencoderKL, DiffusionPipeline, EulerDiscreteScheduler, PNDMScheduler
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.cli import main
from diffusion_kit.core.errors import UserError
from diffusion_kit.core.seeds import seeded
from diffusion_kit.models.adapters.lora_formats import save_lora_as
from diffusion_kit.models.files.names import original_names
from diffusion_kit.models.files.parts import marked_scheduler
from diffusion_kit.models.pretrained import pretrained
from diffusion_kit.models.stock import read_model
from diffusion_kit.testing import Interrupt, randomize, tiny_step
from diffusion_kit.tiny_pipelines import PIPELINES, randomize_lora, tiny_clips, tiny_pipeline

FAMILIES = [name for name in PIPELINES if name not in ("dit", "latte")]


@cache
def _pipeline(name):
    pipeline = tiny_pipeline(name)
    if name == "sd3":  # with the layers that only 3.5 has
        kind, config = type(pipeline.transformer), pipeline.transformer.config
        newer = kind.from_config(config, qk_norm="rms_norm", dual_attention_layers=(0,))
        pipeline.transformer = randomize(newer).eval()
    return pipeline


def denoiser_of(name):
    pipeline = _pipeline(name)
    return copy.deepcopy(pipeline.components.get("unet") or pipeline.transformer)


def in_original_layout(denoiser):
    weights = denoiser.state_dict()
    return {
        name: stack.join([weights[part] for part in stack.parts])
        for name, stack in original_names(denoiser, weights).items()
    }


def renamed(tensors, changes):
    for old, new in changes:
        tensors = {re.sub(old, new, key): value for key, value in tensors.items()}
    return tensors


# The other spellings that ComfyUI accepts in a LoRA for HunyuanVideo.
HUNYUAN_LORA = [
    (r"_mod\.lin\.", "_mod.linear."),
    (r"_attn\.qkv\.", "_attn_qkv."),
    (r"_attn\.proj\.", "_attn_proj."),
    (r"mlp\.0\.", "mlp.fc1."),
    (r"mlp\.2\.", "mlp.fc2."),
    (r"\.modulation\.lin\.", ".modulation.linear."),
]
TENCENT = [
    *HUNYUAN_LORA,
    (r"_attn\.norm\.(q|k)\w+", r"_attn_\1_norm"),
    (r"\.norm\.(q|k)\w+", r".\1_norm"),
    (r"(time_in|guidance_in|t_embedder)\.in_layer", r"\1.mlp.0"),
    (r"(time_in|guidance_in|t_embedder)\.out_layer", r"\1.mlp.2"),
    (r"c_embedder\.in_layer", "c_embedder.linear_1"),
    (r"c_embedder\.out_layer", "c_embedder.linear_2"),
]
RELEASED_SPELLING = {
    "hunyuan_video": TENCENT,
    "flux": [(r"_norm\.weight", "_norm.scale")],
    "flux2": [(r"_norm\.weight", "_norm.scale")],
    "sd": [("^", "model.diffusion_model.")],
    "sdxl": [("^", "model.diffusion_model.")],
}


def by_diffusers(name, original):
    """What diffusers' converter makes of weights in the original layout."""
    denoiser = denoiser_of(name)
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(denoiser).__name__]["checkpoint_mapping_fn"]

    def at_any_width(rows, sizes, dim):  # diffusers takes a single block to be 3072 wide
        width = len(rows) // 7
        return rows.split([width, width, width, 4 * width])

    with patch("torch.split", at_any_width):
        released = renamed(original, RELEASED_SPELLING.get(name, []))
        return convert(checkpoint=dict(released), config=denoiser.config)


@pytest.mark.parametrize("name", FAMILIES)
def test_diffusers_undoes_our_original_names(name):
    denoiser = denoiser_of(name)
    for p in denoiser.parameters():
        nn.init.normal_(p)
    converted = by_diffusers(name, in_original_layout(denoiser))
    assert_close(converted, dict(denoiser.state_dict()), atol=0, rtol=0)


def patched(weight, lora, key):
    """`weight` as ComfyUI changes it by the entries under `key`, which are taken out of `lora`."""
    for down_name, up_name in [("lora_down", "lora_up"), ("lora_A", "lora_B")]:
        if f"{key}.{down_name}.weight" in lora:
            down, up = lora.pop(f"{key}.{down_name}.weight"), lora.pop(f"{key}.{up_name}.weight")
            scale = lora.pop(f"{key}.alpha", len(down)) / len(down)
            changed = weight + scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
            if f"{key}.dora_scale" not in lora:
                return changed
            norms = weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.ndim - 1))
            return changed * (lora.pop(f"{key}.dora_scale") / norms)
    return weight


def as_comfyui_would(name, lora):
    """The weights, in diffusers' layout, once ComfyUI has applied `lora`."""
    original = in_original_layout(denoiser_of(name))
    for own in [key for key in original if key.endswith(".weight")]:
        keys = [f"diffusion_model.{own}", f"lora_unet_{own[:-7].replace('.', '_')}.weight"]
        if name == "hunyuan_video":
            keys += renamed({keys[0]: None}, HUNYUAN_LORA)
        for key in keys:
            original[own] = patched(original[own], lora, key.removesuffix(".weight"))
    weights = by_diffusers(name, original)
    for key in [key for key in weights if key.endswith(".weight")]:
        layer = key.removesuffix(".weight")
        if name in ("sd3", "qwen_image", "z_image"):
            weights[key] = patched(weights[key], lora, f"transformer.{layer}")
        if name in ("sd", "sdxl"):
            weights[key] = patched(weights[key], lora, f"lora_unet_{layer.replace('.', '_')}")
    assert not lora, "ComfyUI would pass over these keys"
    return weights


def merged_by_peft(denoiser):
    denoiser = copy.deepcopy(denoiser)
    for name, layer in list(denoiser.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            denoiser.set_submodule(name, layer.get_base_layer())
    return dict(denoiser.state_dict())


def with_lora(name, **options):
    """An adapter on every layer but the keys', so that joined layers have a gap."""
    denoiser = denoiser_of(name)
    layers = [
        key
        for key, layer in denoiser.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and not key.endswith("to_k")
    ]
    config = LoraConfig(
        r=2,
        lora_alpha=5,
        target_modules="|".join(layers),
        rank_pattern={"to_v": 3},
        alpha_pattern={"to_q": 1},
        **options,
    )
    return randomize_lora(dk.load(inject_adapter_in_model(config, denoiser)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=[pytest.mark.sweep] * (is_dora != (name in ("sd3", "flux"))))
        for name in FAMILIES
        for is_dora, kind in enumerate(["use_rslora", "use_dora"])
    ],
)
def test_comfyui_gives_a_lora_its_trained_strength(name, kind, tmp_path):
    model = with_lora(name, **{kind: True})
    trained = merged_by_peft(model.denoiser)
    file = model.save(tmp_path / "fox.safetensors", "comfyui")
    assert_close(as_comfyui_would(name, load_file(file)), trained, atol=1e-6, rtol=1e-6)

    base = copy.copy(_pipeline(name))
    setattr(base, model.part, denoiser_of(name))
    again = dk.load(base, lora={"init": file})
    assert_close(merged_by_peft(again.denoiser), trained, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["hunyuan_video", pytest.param("sdxl", marks=pytest.mark.sweep)])
def test_only_a_dora_needs_the_weights_of_its_base(name, tmp_path):
    def without_base(model):
        for key, layer in model.denoiser.named_modules():
            if ".lora_" not in key:
                layer.to_empty(device="meta", recurse=False)
        return model

    whole, bare = tmp_path / "whole.safetensors", tmp_path / "bare.safetensors"
    model = with_lora(name)
    save_lora_as(model, whole, "comfyui")
    save_lora_as(without_base(model), bare, "comfyui")
    assert_close(load_file(bare), load_file(whole), atol=0, rtol=0)
    with pytest.raises(UserError, match="needs its base's weights"):
        save_lora_as(without_base(with_lora(name, use_dora=True)), bare, "comfyui")


# The original names of the VAEs and of OpenCLIP, in the order that they apply.
def ldm_names(n_levels):
    return [
        (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
        (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
        (r"up_blocks\.(\d)", lambda match: f"up.{n_levels - 1 - int(match[1])}"),
        (r"upsamplers\.0", "upsample"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_([qkv])", r"\1"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]


WAN_VAE = [
    (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda match: f"upsamples.{4 * int(match[1]) + 3}"),
    ("down_blocks", "downsamples"),
    (r"\.norm1", ".residual.0"),
    (r"\.conv1", ".residual.2"),
    (r"\.norm2", ".residual.3"),
    (r"\.conv2", ".residual.6"),
    ("conv_shortcut", "shortcut"),
    ("norm_out", "head.0"),
    ("conv_out", "head.2"),
    ("conv_in", "conv1"),
    ("post_quant_conv", "conv2"),
    ("quant_conv", "conv1"),
]
OPEN_CLIP = [
    (r"text_model\.encoder\.layers", "transformer.resblocks"),
    (r".*position_embedding\.weight", "positional_embedding"),
    (".*token_embedding", "token_embedding"),
    (".*final_layer_norm", "ln_final"),
    ("layer_norm", "ln_"),
    ("self_attn", "attn"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
]


def as_ldm_vae(vae):
    weights = renamed(vae.state_dict(), ldm_names(len(vae.config.block_out_channels)))
    return {key: w[..., None, None] if w.ndim == 2 else w for key, w in weights.items()}


def as_open_clip(clip):
    weights = renamed(clip.state_dict(), OPEN_CLIP)
    for key in [key for key in weights if ".q_proj." in key]:
        parts = [weights.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        weights[key.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    weights["text_projection"] = weights.pop("text_projection.weight").T
    return weights | {"logit_scale": torch.ones(())}


def as_clip(clip):
    """With the names that transformers 4 wrote."""
    weights = renamed(clip.state_dict(), [("^(?!text_)", "text_model.")])
    return weights | {"text_model.embeddings.position_ids": torch.arange(16)[None]}


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def written(file, weights, header=None):
    save_file({key: value.contiguous().clone() for key, value in weights.items()}, file, header)
    return file


def configs_of(pipeline, folder, without):
    """Store `pipeline`, and delete the weights of the parts `without`."""
    pipeline.save_pretrained(folder)
    for part in without:
        for file in folder.glob(f"{part}/*.safetensors"):
            file.unlink()
    return folder


def assert_same_weights(ours, theirs, parts):
    for part in parts:
        assert_close(*(getattr(p, part).state_dict() for p in (ours, theirs)), atol=0, rtol=0)


def predicted(model):
    return model.forward(tiny_step(model))


def some_in_ci(names, quick):
    return [pytest.param(name, marks=[pytest.mark.sweep] * (name not in quick)) for name in names]


# What ComfyUI's text encoders put before the names that transformers has now.
OLDER_NAMES = {
    "qwen_image": [(r"model\.language_model", "model"), (r"model\.visual", "visual")],
    "z_image": [("^", "model.")],
    "hunyuan_video": [("^", "model.")],
    "flux2": [(r"model\.language_model", "language_model.model"), (r"^model\.", "")],
}


@pytest.mark.parametrize("name", some_in_ci(FAMILIES, ["hunyuan_video", "qwen_image"]))
def test_split_files_give_the_stored_weights(name, tmp_path):
    pipeline = _pipeline(name)
    parts = {key: part for key, part in pipeline.components.items() if isinstance(part, nn.Module)}
    files = {}
    for key, part in parts.items():
        if key in ("unet", "transformer"):
            weights = renamed(in_original_layout(part), RELEASED_SPELLING.get(name, []))
        elif type(part).__name__.startswith("CLIP"):
            weights = as_clip(part)
        elif key == "vae":
            weights = as_ldm_vae(part) if type(part) is AutoencoderKL else part.state_dict()
        else:
            weights = renamed(part.state_dict(), OLDER_NAMES.get(name, []))
            weights.pop("encoder.embed_tokens.weight", None)  # which is T5's `shared`
        files[key] = written(tmp_path / f"{key}.safetensors", weights)
    model = dk.load(configs_of(pipeline, tmp_path / "base", parts), from_files=files)
    assert_same_weights(model.pipeline, pipeline, parts)
    assert torch.equal(predicted(model), predicted(dk.load(pipeline)))


@pytest.mark.parametrize("name", some_in_ci(["qwen_image", "wan"], ["qwen_image"]))
def test_a_vae_in_wans_layout(name, tmp_path):
    kind = type(_pipeline(name).vae)
    vae = kind(base_dim=4)  # with the released number of layers
    base = configs_of(vae, tmp_path / "base", ["."])
    weights = renamed(vae.state_dict(), WAN_VAE)
    model = dk.load(base, from_files=written(tmp_path / "vae.safetensors", weights))
    assert_close(model.denoiser.state_dict(), vae.state_dict(), atol=0, rtol=0)


def test_a_checkpoint_gives_all_its_parts_and_its_prediction(tmp_path, caplog):
    pipeline = _pipeline("sdxl")
    weights = {
        **under("model.diffusion_model.", in_original_layout(pipeline.unet)),
        **under("first_stage_model.", as_ldm_vae(pipeline.vae)),
        **under("conditioner.embedders.0.transformer.", as_clip(pipeline.text_encoder)),
        **under("conditioner.embedders.1.model.", as_open_clip(pipeline.text_encoder_2)),
        "v_pred": torch.zeros(0),
        "ztsnr": torch.zeros(0),
    }
    parts = ["unet", "vae", "text_encoder", "text_encoder_2"]
    base = configs_of(pipeline, tmp_path / "base", parts)
    file = written(tmp_path / "sdxl.safetensors", weights)
    model = dk.load(base, from_files=file, variant="fp16")
    assert_same_weights(model.pipeline, pipeline, parts)
    assert model.scheduler.config.prediction_type == "v_prediction"
    assert model.scheduler.alphas_cumprod[-1] < 1e-6 < pipeline.scheduler.alphas_cumprod[-1]

    with pytest.raises(UserError, match=r"load\('owner/name', from_files="):
        dk.load(file)
    for stray in [
        "first_stage_model.stray.weight",
        "conditioner.embedders.0.transformer.text_model.encoder.layers.9.mlp.fc1.bias",
        "conditioner.embedders.1.model.stray",
        "control_model.stray",
    ]:
        written(file, weights | {stray: torch.ones(2)})
        with pytest.raises(UserError, match=r"(no place for|holds) \S*(stray|layers\.9)"):
            dk.load(base, from_files=file)
    dk.load(base, from_files=dict.fromkeys(parts, file))
    assert "control_model.stray, which is not read" in caplog.text


def test_ztsnr_is_not_left_to_a_setting_that_the_scheduler_only_carries(tmp_path):
    scheduler = PNDMScheduler.from_config(
        EulerDiscreteScheduler(rescale_betas_zero_snr=False).config
    )
    file = written(tmp_path / "sd.safetensors", dict.fromkeys(["v_pred", "ztsnr"], torch.zeros(0)))
    assert marked_scheduler(scheduler, file).alphas_cumprod[-1] == 0


def test_a_text_encoder_with_no_head_is_the_same_for_every_seed(tmp_path):
    pipeline = _pipeline("qwen_image")
    base = configs_of(pipeline, tmp_path / "base", ["text_encoder"])
    weights = pipeline.text_encoder.state_dict()
    del weights["lm_head.weight"]
    files = {"text_encoder": written(tmp_path / "text.safetensors", weights)}
    first, second = (dk.load(base, from_files=files, seed=seed).text_encoder for seed in (0, 1))
    assert first.identity == second.identity  # which names the cache


def test_a_head_that_a_folder_lacks_is_drawn_as_stored_runs_know_it(tmp_path):
    (encoder := _pipeline("qwen_image").text_encoder).save_pretrained(tmp_path)
    weights = encoder.state_dict()
    del weights["lm_head.weight"]
    written(tmp_path / "model.safetensors", weights)
    with seeded(0):
        stock = type(encoder).from_pretrained(tmp_path)
    with seeded(0):
        ours = read_model(type(encoder), str(tmp_path), "", None)
    assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)


def scaled_fp8(weights, ending):
    """`weights` as a scaled fp8 file holds them, and the values that this stands for."""
    stored, meant = dict(weights), dict(weights)
    for key, weight in weights.items():
        if weight.ndim == 2 and "blocks" in key:
            scale = weight.abs().max() / 448
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
            stored[key.removesuffix("weight") + ending] = scale
            meant[key] = stored[key].float() * scale
    return stored, meant


@pytest.fixture
def flux(tmp_path):
    """A folder for Flux that lacks the denoiser's weights, and those in the original layout."""
    pipeline = _pipeline("flux")
    base = configs_of(pipeline, tmp_path / "base", ["transformer"])
    return base, in_original_layout(pipeline.transformer)


@pytest.mark.parametrize("ending", ["scale_weight", "weight_scale"])
def test_a_scaled_file_is_value_times_scale(ending, flux, tmp_path):
    base, weights = flux
    stored, meant = scaled_fp8(weights, ending)
    file = written(tmp_path / "fp8.safetensors", under("model.diffusion_model.", stored))
    model = dk.load(base, from_files={"transformer": file})
    assert_close(dict(model.denoiser.state_dict()), by_diffusers("flux", meant), atol=0, rtol=0)


def test_a_lora_on_files_resumes_and_reopens(flux, tmp_path, monkeypatch):
    base, weights = flux
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    file = written(tmp_path / "fp8.safetensors", scaled_fp8(weights, "weight_scale")[0])
    options = {
        "from_files": {"transformer": file.name},
        "quantize_text": "int8",
        "tile_vae": {"size": 4},
        "dtype": "bf16",
    }
    settings = {"steps": 2, "optimizer": {"lr": 0.01}, "cpu": True, "progress": False}
    for callbacks in ([Interrupt(1)], []):
        model = dk.load(base, lora={"rank": 2}, **options)
        run = dk.fit(model, tiny_clips(2), out="run", resume=True, callbacks=callbacks, **settings)
    final = run.out.absolute() / "final"
    assert run.step == 2 and not (final / "base").exists()
    for public in [final / "diffusion_kit.json", final / "README.md"]:
        assert str(tmp_path) not in public.read_text()

    monkeypatch.chdir(base)
    prompt = {"prompt": "a fox", "num_inference_steps": 2}
    again = dk.load(final)
    assert again.sample(prompt) == model.sample(prompt)
    assert again.vae.identity == model.vae.identity
    assert again.text_encoder.identity == model.text_encoder.identity

    moved = file.rename(tmp_path / "moved.safetensors")
    with pytest.raises(UserError, match=r"There is no file \S*fp8"):
        dk.load(final)
    exact = dk.load(final, from_files=moved, quantize_text=False, tile_vae=False)
    assert exact.vae.identity != model.vae.identity
    assert exact.text_encoder.identity != model.text_encoder.identity
    with pytest.raises(UserError, match="has changed"):
        dk.load(final, from_files=written(file, weights))


@pytest.mark.parametrize("name", some_in_ci(FAMILIES, ["flux"]))
def test_diffusers_opens_an_export_with_quantised_text(name, tmp_path):
    _pipeline(name).save_pretrained(base := tmp_path / "base")
    exact, model = dk.load(base), dk.load(base, quantize_text="fp8")
    stock = dk.load(DiffusionPipeline.from_pretrained(model.save(tmp_path / "out", samples=False)))
    ours, theirs, unrounded = (each.condition(["a fox"], [None]) for each in (model, stock, exact))
    assert_close(ours, theirs, atol=0, rtol=0)
    assert any(not torch.equal(ours[key], unrounded[key]) for key in ours)


def test_replaced_weights_are_not_downloaded(flux, tmp_path, monkeypatch):
    """The Hub is played by a folder. diffusers chooses the files as it would."""
    _, weights = flux
    _pipeline("flux").save_pretrained(remote := tmp_path / "remote")
    written(remote / "single.safetensors", weights)
    names = [file.relative_to(remote).as_posix() for file in remote.rglob("*.*")]
    local, downloaded = tmp_path / "local", set()

    def download(repository, file, **options):
        if file not in names:
            raise EntryNotFoundError(file)
        downloaded.add(file)
        (local / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copyfile(remote / file, local / file))

    def download_all(repository, allow_patterns, ignore_patterns, **options):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        for file in filter_repo_objects(names, **patterns):
            download(repository, file)
        return str(local)

    info = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])
    stock = "diffusers.pipelines.pipeline_utils"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(f"{stock}._resolve_revision", lambda *_, **__: None, raising=False)
    monkeypatch.setattr(f"{stock}.model_info", lambda *_, **__: info)
    monkeypatch.setattr(f"{stock}.snapshot_download", download_all)
    for module in (stock, "diffusion_kit.models.hub_files", "diffusion_kit.models.files.parts"):
        monkeypatch.setattr(f"{module}.hf_hub_download", download)

    model = dk.load("someone/flux", from_files="hf://someone/flux/single.safetensors")
    assert_same_weights(model.pipeline, _pipeline("flux"), ["transformer", "vae"])
    assert {file for file in downloaded if "transformer/" in file} == {"transformer/config.json"}


def test_ltx_keeps_its_denoiser_and_its_vae_in_one_file(tmp_path):
    pipeline = copy.copy(_pipeline("ltx"))
    vae = type(pipeline.vae)(  # with the released layers
        latent_channels=4,
        block_out_channels=(4, 8, 16, 16),
        decoder_block_out_channels=(4, 8, 16, 16),
    )
    vae.latents_mean, vae.latents_std = torch.randn(4), torch.rand(4)
    pipeline.register_modules(vae=vae)
    # The original has one flat list of blocks on each side.
    up = ["mid_block", "up_blocks.0", "up_blocks.1.upsamplers.0", "up_blocks.1"]
    up += [f"up_blocks.{i}{end}" for i in (2, 3) for end in (".conv_in", ".upsamplers.0", "")]
    down = [f"down_blocks.{i}{end}" for i in (0, 1) for end in ("", ".downsamplers.0", ".conv_out")]
    down += ["down_blocks.2", "down_blocks.2.downsamplers.0", "down_blocks.3", "mid_block"]
    changes = [
        (rf"{side}\.{block}\.", f"{side}.{flat}-{blocks.index(block)}.")
        for side, flat, blocks in [("encoder", "down", down), ("decoder", "up", up)]
        for block in sorted(blocks, key=len, reverse=True)
    ]
    changes += [
        (r"-(\d)", r"_blocks.\1"),
        ("resnets", "res_blocks"),
        (r"conv_shortcut\.conv", "conv_shortcut"),
        ("norm3", "norm3.norm"),
        ("latents_(mean|std)", r"per_channel_statistics.\1-of-means"),
    ]
    weights = under("model.diffusion_model.", in_original_layout(pipeline.transformer))
    weights |= under("vae.", renamed(vae.state_dict(), changes))
    weights["vae.per_channel_statistics.channel"] = torch.arange(4)
    parts = ["transformer", "vae"]
    base = configs_of(pipeline, tmp_path / "base", parts)
    model = dk.load(base, from_files=written(tmp_path / "ltx.safetensors", weights))
    assert_same_weights(model.pipeline, pipeline, parts)


def test_a_config_fine_tunes_all_of_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline = _pipeline("sd3")
    weights = {
        **under("model.diffusion_model.", in_original_layout(pipeline.transformer)),
        **under("text_encoders.clip_l.transformer.", as_clip(pipeline.text_encoder)),
        **under("text_encoders.clip_g.transformer.", as_clip(pipeline.text_encoder_2)),
        **under("text_encoders.t5xxl.transformer.", pipeline.text_encoder_3.state_dict()),
    }
    encoders = ["text_encoder", "text_encoder_2", "text_encoder_3"]
    configs_of(pipeline, tmp_path / "base", ["transformer", *encoders])
    stored = written(tmp_path / "sd3.safetensors", weights).read_bytes()
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8), "red").save("photos/0.png")
    (tmp_path / "photos/0.txt").write_text("a fox")
    config = {
        "model": {"name": "base", "from_files": "sd3.safetensors", "tile_vae": True},
        "data": [{"path": "photos", "resolution": 8}],
        "steps": 1,
        "batch_size": 1,
        "out": "run",
        "cpu": True,
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    result = CliRunner().invoke(main, ["train", "config.yaml"])
    assert result.exit_code == 0, result.output

    trained = DiffusionPipeline.from_pretrained("run/final")
    assert_same_weights(trained, pipeline, encoders)
    before, after = (
        each.transformer.transformer_blocks[0].attn.to_k for each in (pipeline, trained)
    )
    assert 0 < (after.weight - before.weight).abs().max() < 0.01
    assert (tmp_path / "sd3.safetensors").read_bytes() == stored
    with pytest.raises(UserError, match="no run or export"):
        dk.load("run", from_files="sd3.safetensors")


@pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao; `make test-all` runs it")
def test_a_file_is_quantized_as_its_folder_would_be(flux, tmp_path):
    base, weights = flux
    file = written(tmp_path / "flux.safetensors", weights)
    _pipeline("flux").save_pretrained(tmp_path / "whole")
    options = {"lora": {"rank": 2}, "quantize": "int8"}
    model = dk.load(base, from_files=file, **options)
    assert torch.equal(predicted(model), predicted(dk.load(tmp_path / "whole", **options)))
    export = model.save(tmp_path / "export", samples=False)
    assert torch.equal(predicted(dk.load(export)), predicted(model))

    key = "double_blocks.0.img_attn.qkv.weight"
    written(file, weights | {key: -weights[key]})
    with pytest.raises(UserError, match="has changed"):
        dk.load(export)


PEAK_MEMORY = """
import re, sys, diffusion_kit as dk
from pathlib import Path

def kilobytes(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load = dk.load
before = kilobytes("VmRSS")
model = load(sys.argv[1], from_files=sys.argv[2], dtype="bf16", lora={"rank": 1})
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_scaled", [False, True])
def test_reading_holds_about_one_copy(is_scaled, tmp_path):
    pipeline = _pipeline("flux")
    base = configs_of(pipeline, tmp_path / "base", ["transformer"])
    sizes = {"num_attention_heads": 96, "num_layers": 10, "num_single_layers": 20}
    with torch.device("meta"):
        large = type(pipeline.transformer).from_config(pipeline.transformer.config, **sizes)
    large.save_config(base / "transformer")
    shapes = {key: weight.shape for key, weight in in_original_layout(large).items()}
    weights = {key: torch.ones(shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
    size = sum(weight.nbytes for weight in weights.values())
    if is_scaled:
        weights, _ = scaled_fp8(weights, "weight_scale")
    save_file(weights, file := tmp_path / "large.safetensors")
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, base, file]))
    print(f"{peak / 1e6:.0f} MB at the peak, for {size / 1e6:.0f} MB of weights")
    assert peak < 1.2 * size


@pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao; `make test-all` runs it")
@pytest.mark.parametrize(("n_visible", "expected"), [(8, 3), (1, 0)])
def test_a_rank_reads_a_quantized_base_on_its_own_gpu(n_visible, expected, tmp_path, monkeypatch):
    """There is no GPU here, so only the current device's number is played."""
    _pipeline("flux").transformer.save_pretrained(tmp_path)
    current, seen = [None], []

    @contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    def update_device_map(self, device_map):  # where bitsandbytes asks for the current device
        seen.append(current[-1])

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: n_visible)
    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    quantizer = "diffusers.quantizers.torchao.TorchAoHfQuantizer"
    monkeypatch.setattr(f"{quantizer}.update_device_map", update_device_map)
    pretrained(str(tmp_path), quantize="int8")
    assert seen == [expected] and current == [None]
