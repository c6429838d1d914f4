# A LoRA on pictures with captions. The holes are random, unless the data has inpaint_mask.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: black-forest-labs/FLUX.1-Fill-dev
  dtype: fp8
  lora: {rank: 16}
data:
  - {path: pictures, resolution: 768}
objective: {timesteps: logit_normal, shift: flux}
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
