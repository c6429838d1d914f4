"The two jobs of `rivals.ipynb`, written directly on diffusers, peft and accelerate."

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from stopwatch import BATCH_SIZE, DDPM, JOB, ROOT, SIDE, STEPS, lap
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

accelerator = Accelerator()
device = accelerator.device


class Files(Dataset[Any]):
    def __init__(self, paths: list[Path], read: Any) -> None:
        self.paths, self.read = paths, read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.read(self.paths[index])


def pixels_of(path: Path, side: int = 32) -> torch.Tensor:
    picture = ImageOps.fit(Image.open(path).convert("RGB"), (side, side), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 127.5 - 1


def train(model: Any, data: Files, loss_of: Any, ema: Any = None) -> None:
    weights = [p for p in model.train().parameters() if p.requires_grad]
    loader = DataLoader(data, BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.AdamW(weights, 1e-4, weight_decay=0, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    batches = (batch for _ in range(STEPS) for batch in loader)
    for _ in (bar := tqdm(range(STEPS))):
        loss = loss_of(model, next(batches))
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            ema.step(weights)
        bar.set_postfix(loss=loss.item())
        lap(model)


def ddpm() -> None:
    from diffusers import DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    unet = UNet2DModel.from_pretrained(DDPM).to(device)
    scheduler = DDPMScheduler.from_pretrained(DDPM)

    def loss_of(model: Any, clean: torch.Tensor) -> torch.Tensor:
        noise, t = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=device)
        return F.mse_loss(model(scheduler.add_noise(clean, noise, t), t).sample, noise)

    train(
        unet,
        Files(sorted(ROOT.glob("small/*.png")), pixels_of),
        loss_of,
        EMAModel(unet.parameters(), 0.999),
    )


@torch.no_grad()
def fill_cache(paths: list[Path]) -> None:
    "Loads the encoders only if a picture is new, and drops them before the transformer comes."
    from diffusers import FluxPipeline

    pipeline = FluxPipeline.from_pretrained(ROOT / "flux", transformer=None).to(device)
    (ROOT / "cache").mkdir(exist_ok=True)
    for path in paths:
        moments = pipeline.vae.encode(pixels_of(path, SIDE)[None].to(device)).latent_dist
        text, pooled, _ = pipeline.encode_prompt(
            path.with_suffix(".txt").read_text(), max_sequence_length=64
        )
        row = {"mean": moments.mean, "std": moments.std, "text": text, "pooled": pooled}
        save_file(
            {key: value[0].clone().contiguous() for key, value in row.items()},
            ROOT / "cache" / path.stem,
        )


def flux() -> None:
    from diffusers import AutoencoderKL, FluxTransformer2DModel
    from peft import LoraConfig

    if new := [
        path
        for path in sorted(ROOT.glob("photos/*.jpg"))
        if not (ROOT / "cache" / path.stem).exists()
    ]:
        fill_cache(new)
    vae = AutoencoderKL.load_config(ROOT / "flux/vae")
    transformer = FluxTransformer2DModel.from_pretrained(ROOT / "flux/transformer").requires_grad_(
        False
    )
    layers = [
        "to_q",
        "to_k",
        "to_v",
        "to_out.0",
        "add_q_proj",
        "add_k_proj",
        "add_v_proj",
        "to_add_out",
    ]
    transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=layers))

    def loss_of(model: Any, batch: Any) -> torch.Tensor:
        latents = batch["mean"] + batch["std"] * torch.randn_like(batch["std"])
        latents = F.pixel_unshuffle((latents - vae["shift_factor"]) * vae["scaling_factor"], 2)
        places = torch.cartesian_prod(
            *(torch.arange(side, device=device) for side in (1, *latents.shape[2:]))
        )
        clean = latents.flatten(2).transpose(1, 2)
        noise, t = torch.randn_like(clean), torch.rand(len(clean), device=device)
        predicted = model(
            hidden_states=clean.lerp(noise, t[:, None, None]),
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            timestep=t,
            img_ids=places.float(),
            txt_ids=torch.zeros(64, 3, device=device),
        ).sample
        return F.mse_loss(predicted, noise - clean)

    train(transformer, Files(sorted(ROOT.glob("cache/*")), load_file), loss_of)


{"ddpm": ddpm, "flux": flux}[JOB]()
