# A LoRA on clips with captions. Each clip starts from its own first frame.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  task: image_to_video  # leave this out to train it from text alone
  dtype: bf16
  lora: {rank: 16}
data:
  - {path: clips, resolution: 480, frames: 49, fps: 24}
objective: {timesteps: logit_normal, shift: 5}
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
