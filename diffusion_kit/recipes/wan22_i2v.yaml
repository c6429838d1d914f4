# A LoRA on clips with captions. Each clip starts from its own first frame.
# A run trains one of the two experts. For the second, add model.expert=low and another `out`.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: Wan-AI/Wan2.2-I2V-A14B-Diffusers
  expert: high
  dtype: fp8
  lora: {rank: 16}
data:
  - {path: clips, resolution: 480, frames: 33, fps: 16}
objective: {shift: 3}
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
