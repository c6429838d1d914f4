# A LoRA on pictures with captions. The holes are random, unless the data has inpaint_mask.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: stable-diffusion-v1-5/stable-diffusion-inpainting
  dtype: bf16
  lora: {rank: 16}
data:
  - {path: pictures, resolution: 512}
optimizer: {name: adamw, lr: 1e-4}
schedule: {warmup: 50}
clip_norm: 1.0
precision: bf16
tf32: true
batch_size: 4
steps: 1500
gradient_checkpointing: true
cache: {path: cache, dtype: bf16}
checkpoint: {every: 250, keep: 3}
