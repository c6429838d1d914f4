# A LoRA on clips with captions. Meant for a 24 GB card.
# At 49x480x832, add model.block_swap=32.
# These are starting values: the recipe has run only on a tiny model.
model: {name: hunyuanvideo-community/HunyuanVideo, dtype: fp8, lora: {rank: 16}}
data:
  - {path: clips, resolution: 384, frames: 33, fps: 24}
objective: {timesteps: logit_normal, shift: 7}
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
