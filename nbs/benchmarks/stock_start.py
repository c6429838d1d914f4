"""The least that trains a Flux LoRA with diffusers and peft: read the pipeline, and update once.

python stock_start.py FOLDER SIDE TOKENS RANK
"""

import sys

import torch
from diffusers import FluxPipeline
from peft import LoraConfig

folder, side, tokens, rank = sys.argv[1], *map(int, sys.argv[2:])
pipeline = FluxPipeline.from_pretrained(folder, dtype=torch.bfloat16)
transformer = pipeline.transformer.requires_grad_(False)
attention = ["to_q", "to_k", "to_v", "to_out.0"]
transformer.add_adapter(LoraConfig(r=rank, target_modules=attention))
transformer.enable_gradient_checkpointing()
optimizer = torch.optim.AdamW(p for p in transformer.parameters() if p.requires_grad)

with torch.no_grad():
    text, pooled, text_ids = pipeline.encode_prompt("a fox", max_sequence_length=tokens)
    latents = pipeline.vae.encode(torch.zeros(1, 3, side, side).bfloat16()).latent_dist.mean
_, channels, height, width = latents.shape
clean = pipeline._pack_latents(latents, 1, channels, height, width)  # noqa: SLF001
ids = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", clean.dtype)  # noqa: SLF001
noise, t = torch.randn_like(clean), torch.tensor([0.5])
velocity = transformer((clean + noise) / 2, text, pooled, t, ids, text_ids, torch.ones(1)).sample
(velocity - (noise - clean)).float().square().mean().backward()
optimizer.step()
