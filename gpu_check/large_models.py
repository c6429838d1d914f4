"""Stage c: Flux and HunyuanVideo at full size, by their recipes and within 24 GB.

Their weights are random.
"""

from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

import diffusion_kit as dk
from diffusion_kit.config import read_config
from diffusion_kit.tiny_pipelines import tiny_clips, tiny_pipeline

from .clock import Clock
from .stage import Figures, Stage, free_the_card, require

CAP = 24e9  # bytes
ROUTE: dict[str, Any] = {"ratio": 0.5, "start": 2, "end": -3}


@torch.no_grad()
def random_denoiser(kind: Any, **config: Any) -> nn.Module:
    """A denoiser with random weights, in bf16 on the host.

    One block of random values is repeated, since drawing 12 billion would take minutes.
    """
    with init_empty_weights(include_buffers=False):  # so rotary tables keep their values
        denoiser = kind(**config)
    shapes = {name: weight.shape for name, weight in denoiser.named_parameters()}
    empty = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    denoiser.load_state_dict(empty, assign=True)
    block = torch.randn(2**22, dtype=torch.bfloat16)
    for name, weight in denoiser.named_parameters():
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
            continue
        scaled = block * weight[0].numel() ** -0.5
        for piece in weight.view(-1).split(len(block)):
            piece.copy_(scaled[: len(piece)])
    return denoiser


def resized(module: Any, **changes: Any) -> Any:
    """A new transformers model like `module`, with other sizes."""
    return type(module)(type(module.config)(**module.config.to_dict() | changes)).eval()


def thin_encoders(name: str) -> dict[str, Any]:
    """Encoders whose results have the released shapes.

    The cache keeps them off the card, so they can be shallow.
    """
    tiny = tiny_pipeline(name)
    thin = {"layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 16}
    if name == "flux":
        blocks = {
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
        }
        return tiny.components | {
            "vae": diffusers.AutoencoderKL(
                block_out_channels=[8] * 4, shift_factor=0.1, **blocks, **thin
            ),
            "text_encoder": resized(tiny.text_encoder, hidden_size=768),
            "text_encoder_2": resized(tiny.text_encoder_2, d_model=4096),
        }
    if name == "wan":
        return tiny.components | {
            "vae": diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1),
            "text_encoder": resized(tiny.text_encoder, d_model=4096),
        }
    if name == "qwen_image":
        text = tiny.text_encoder.config.text_config.to_dict() | {"hidden_size": 3584}
        text["rope_parameters"] |= {
            "mrope_section": [3584 // text["num_attention_heads"] // 2, 0, 0]
        }
        return tiny.components | {
            "vae": diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1),
            "text_encoder": resized(tiny.text_encoder, text_config=text),
        }
    return tiny.components | {
        "vae": diffusers.AutoencoderKLHunyuanVideo(block_out_channels=(8,) * 4, **thin),
        "text_encoder": resized(tiny.text_encoder, hidden_size=4096),
        "text_encoder_2": resized(tiny.text_encoder_2, hidden_size=768),
    }


def pipeline_of(name: str, tiny: bool) -> Any:
    """A pipeline at diffusers' default sizes, which are the released ones.

    A rehearsal keeps the encoders' shapes, and has six thin blocks.
    """
    sizes = {"num_layers": 3, "num_single_layers": 3, "num_attention_heads": 1} if tiny else {}
    if name == "flux":
        denoiser = random_denoiser(diffusers.FluxTransformer2DModel, guidance_embeds=True, **sizes)
        return diffusers.FluxPipeline(**thin_encoders(name) | {"transformer": denoiser})
    one_list = {"num_layers": 6, "num_attention_heads": 1} if tiny else {}
    if name == "wan":
        narrow = {"ffn_dim": 32} if tiny else {}
        denoiser = random_denoiser(diffusers.WanTransformer3DModel, **one_list, **narrow)
        return diffusers.WanPipeline(**thin_encoders(name) | {"transformer": denoiser})
    if name == "qwen_image":
        denoiser = random_denoiser(diffusers.QwenImageTransformer2DModel, **one_list)
        return diffusers.QwenImagePipeline(**thin_encoders(name) | {"transformer": denoiser})
    denoiser = random_denoiser(diffusers.HunyuanVideoTransformer3DModel, **sizes)
    return diffusers.HunyuanVideoPipeline(**thin_encoders(name) | {"transformer": denoiser})


@cache  # three checks share Flux, which takes a while to build
def model_of(name: str, tiny: bool) -> dk.Family:
    return dk.load(**read_config(Path(name))["model"] | {"name": pipeline_of(name, tiny)})


def train(stage: Stage, name: str, side: int | None = None, addons: Any = ()) -> Figures:
    """A few updates by the recipe `name`, at its own resolution unless `side` is given."""
    settings = read_config(Path(name))
    (source,) = settings["data"]
    side, frames = side or source["resolution"], source.get("frames")
    if stage.tiny:
        side, frames = side // 256 * 16, frames and 5
    model, clock = model_of(name, stage.tiny), Clock(1, 1) if stage.tiny else Clock(2, 5)
    settings = {
        key: value for key, value in settings.items() if key not in ("model", "data", "checkpoint")
    }
    settings["cache"]["path"] = stage.scratch / "cache"
    settings |= {
        "steps": clock.warmup + clock.steps,
        "addons": addons,
        "callbacks": [clock],
        "log": {"level": "error"},
    }
    run = dk.fit(model, tiny_clips(2, side, frames), progress=False, **settings)
    require(not run.skipped, f"{run.skipped} updates were not finite.")

    figures = {
        "size": [frames, side, side] if frames else [side, side],
        "billions_of_weights": sum(weight.numel() for weight in model.denoiser.parameters()) / 1e9,
        "step_seconds": clock.seconds,
    }
    if not stage.tiny:
        figures["peak_allocated_gb"] = torch.cuda.max_memory_allocated() / 1e9
        figures["peak_reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return figures


def cap_memory(size: float) -> None:
    """Beyond `size` bytes, torch will raise as it would on a smaller card."""
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, size / total))


def run(stage: Stage) -> None:
    transformers.logging.set_verbosity_error()
    if not stage.tiny:
        cap_memory(CAP)
    stage.check("flux", train, "flux")
    plain = stage.check("flux at 1024 px", train, "flux", 1024)
    routed = stage.check(
        "flux at 1024 px with tread", train, "flux", 1024, [{"name": "tread"} | ROUTE]
    )
    if plain and routed:
        gain = plain["step_seconds"] / routed["step_seconds"]
        stage.target("at least 1.5x from TREAD on Flux at 1024 px", gain, gain >= 1.5)
    if model_of.cache_info().currsize:
        model_of("flux", stage.tiny).to("meta")
        free_the_card()
    stage.check("hunyuan_video", train, "hunyuan_video")
