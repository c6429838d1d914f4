# A LoRA on pictures with captions. Meant for a 24 GB card.
# For 16 GB at 1024 px, add data.0.resolution=1024 model.block_swap=22.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: black-forest-labs/FLUX.1-dev
  dtype: fp8
  lora: {rank: 16, targets: [attn, ff, ff_context]}  # the layers that diffusers' DreamBooth script adapts
data:
  - {path: pictures, resolution: 768}
objective: {timesteps: logit_normal, shift: flux}
optimizer: {name: adamw, lr: 1e-4}
schedule: {name: wsd, warmup: 50}  # the rate falls over the last fifth
clip_norm: 1.0
precision: bf16
tf32: true
batch_size: 1
steps: 1500
gradient_checkpointing: true
cache: {path: cache, dtype: bf16}
checkpoint: {every: 250, keep: 3}
