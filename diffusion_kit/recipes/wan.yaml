# A LoRA on clips with captions. Meant for a 24 GB card.
# Wan 14B at 49x480x832 needs model.dtype=fp8 model.block_swap=32 there.
# These are starting values: the recipe has run only on a tiny model.
model: {name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers, dtype: bf16, lora: {rank: 16}}
data:
  - {path: clips, resolution: 480, frames: 33, fps: 16}
objective: {timesteps: logit_normal, shift: 3}
optimizer: {name: adamw, lr: 1e-4}
schedule: {warmup: 50}
clip_norm: 1.0
precision: bf16
tf32: true
batch_size: 1
steps: 1500
gradient_checkpointing: true
cache: {path: cache, dtype: bf16}
checkpoint: {every: 250, keep: 3}
