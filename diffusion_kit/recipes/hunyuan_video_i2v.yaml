# A LoRA on clips with captions. Each clip starts from its own first frame.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: hunyuanvideo-community/HunyuanVideo-I2V
  dtype: fp8
  lora: {rank: 16}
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
