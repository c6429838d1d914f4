"The models and pictures of `rivals.ipynb`, and its held-out losses, which use diffusers alone."

from itertools import islice
from pathlib import Path

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from diffusers import AutoencoderKL, DDPMPipeline, FluxTransformer2DModel, UNet2DModel
from matplotlib.cbook import get_sample_data
from PIL import Image

import diffusion_kit as dk
from diffusion_kit.tiny_pipelines import tiny_pipeline

PROMPT = "a photo of sks person"

for library in (diffusers, transformers):
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()


def pixels_in(folder: Path, side: int) -> torch.Tensor:
    pictures = [Image.open(path).resize((side, side)) for path in sorted(folder.iterdir())]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1


def write_clothes(folder: Path, side: int, start: int, count: int) -> Path:
    "Pictures from the embedded Fashion-MNIST, as RGB files."
    folder.mkdir()
    samples = islice(dk.source("demo:fashion-mnist"), start, start + count)
    for number, sample in enumerate(samples):
        grey = ((sample.pixels[0] + 1) * 127.5).round().byte().numpy()
        Image.fromarray(grey).resize((side, side)).convert("RGB").save(folder / f"{number}.png")
    return folder


def write_portraits(folder: Path, count: int, seed: int) -> Path:
    "Views of one subject, which are parts of matplotlib's portrait of Grace Hopper."
    folder.mkdir()
    portrait = Image.open(get_sample_data("grace_hopper.jpg"))
    for number, (left, top) in enumerate(np.random.default_rng(seed).uniform(0, 150, (count, 2))):
        view = portrait.resize((1024, 1024), box=(left, top, left + 360, top + 360))
        view.save(folder / f"{number}.jpg")
    return folder


def write_unet(folder: Path) -> Path:
    "The config of a UNet with 1.1M weights."
    UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
        attention_head_dim=64,
    ).save_config(folder)
    return folder


@torch.no_grad()
def _vae(pixels: torch.Tensor) -> AutoencoderKL:
    "A random VAE whose latents of `pixels` are like a trained one's: of unit size, with no noise."
    vae = AutoencoderKL(
        block_out_channels=(8, 16, 32, 32),
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        latent_channels=16,
        norm_num_groups=8,
    )
    vae.quant_conv.bias[16:] = -20  # the logarithm of the variance
    latents = vae.encode(pixels).latent_dist.mean
    vae.register_to_config(
        shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item()
    )
    return vae


def write_flux(folder: Path, heads: int, depth: int, pictures: Path) -> Path:
    """A random Flux with `depth` double blocks, and twice as many single ones.

    As in FLUX.1, T5 is 4/3 as wide as the transformer, and has about 0.4 of its weights.
    """
    torch.manual_seed(0)
    pipeline = tiny_pipeline("flux")
    text_width = 64 * heads * 4 // 3
    t5 = transformers.T5Config(
        vocab_size=len(pipeline.tokenizer_2),
        d_model=text_width,
        d_ff=text_width * 5 // 2,
        num_heads=text_width // 64,
        num_layers=round(depth * 24 / 19),
        feed_forward_proj="gated-gelu",
    )
    transformer = FluxTransformer2DModel(
        num_layers=depth,
        num_single_layers=2 * depth,
        num_attention_heads=heads,
        attention_head_dim=64,
        axes_dims_rope=(16, 24, 24),
        joint_attention_dim=text_width,
        pooled_projection_dim=8,
        guidance_embeds=True,
    )
    pipeline.register_modules(
        transformer=transformer,
        text_encoder_2=transformers.T5EncoderModel(t5),
        vae=_vae(pixels_in(pictures, 128)),
    )
    # The script pads to CLIP's usual length, whatever the tokenizer says.
    clip = pipeline.text_encoder
    clip.config.max_position_embeddings = pipeline.tokenizer.model_max_length = 77
    pipeline.register_modules(text_encoder=type(clip)(clip.config))
    pipeline.save_pretrained(folder)
    return folder


def write_pretrained(folder: Path, flux: Path, pictures: Path, steps: int) -> Path:
    "The pipeline `flux` after a short training on `pictures`, so that a LoRA has a base to adapt."
    model = dk.load(flux, max_length=8)
    dk.fit(
        model,
        dk.source(pictures, default_caption="a"),
        steps=steps,
        batch_size=8,
        optimizer={"lr": 2e-3, "betas": (0.9, 0.95)},
        schedule={"name": "linear", "warmup": steps // 10},
        clip_norm=1.0,
        cache=folder.with_name("cache"),
        cpu=True,
        progress=False,
    )
    model.pipeline.save_pretrained(folder)
    return folder


@torch.no_grad()
def unet_loss(export: Path, pictures: Path) -> float:
    "The squared error of the predicted noise, at times spread evenly over the schedule."
    pipeline = DDPMPipeline.from_pretrained(export)
    clean = pixels_in(pictures, pipeline.unet.config.sample_size)
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    times = ((torch.arange(len(clean)) + 0.5) * 1000 / len(clean)).long()
    noisy = pipeline.scheduler.add_noise(clean, noise, times)
    return F.mse_loss(pipeline.unet(noisy, times).sample, noise).item()


@torch.no_grad()
def flux_loss(base: Path, lora: Path | None, pictures: Path, side: int, tokens: int) -> float:
    "The squared error of the predicted flow, at the 28 times that the stock pipeline samples at."
    pipeline = diffusers.FluxPipeline.from_pretrained(base)
    if lora:
        pipeline.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    vae = pipeline.vae
    latents = vae.encode(pixels_in(pictures, side)).latent_dist.mean
    latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
    clean = pipeline._pack_latents(latents, *latents.shape)
    text, pooled, text_ids = pipeline.encode_prompt(PROMPT, max_sequence_length=tokens)
    places = pipeline._prepare_latent_image_ids(1, side // 16, side // 16, "cpu", torch.float32)

    mu = diffusers.pipelines.flux.pipeline_flux.calculate_shift(len(places))
    pipeline.scheduler.set_timesteps(sigmas=np.linspace(1, 1 / 28, 28), mu=mu)
    generator = torch.Generator().manual_seed(0)
    errors = []
    for number, t in enumerate(pipeline.scheduler.sigmas[:-1]):
        picture = clean[number % len(clean), None]
        noise = torch.randn(picture.shape, generator=generator)
        flow = pipeline.transformer(
            picture.lerp(noise, t),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            timestep=t[None],
            guidance=torch.ones(1),
            img_ids=places,
            txt_ids=text_ids,
        ).sample
        errors.append(F.mse_loss(flow, noise - picture).item())
    return float(np.mean(errors))
