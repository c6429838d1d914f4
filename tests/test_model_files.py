"""Files in the original layouts. diffusers' converters and ComfyUI's rules are the judges."""

import copy
import re
from functools import cache
from unittest.mock import patch

import pytest
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.core.errors import UserError
from diffusion_kit.models.adapters.lora_formats import save_lora_as
from diffusion_kit.models.files.names import original_names
from diffusion_kit.testing import randomize
from diffusion_kit.tiny_pipelines import PIPELINES, randomize_lora, tiny_pipeline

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
