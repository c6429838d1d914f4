# A LoRA on clips with captions. Each clip starts from its own first frame.
# These are starting values: the recipe has run only on a tiny model.
model:
  name: Lightricks/LTX-Video
  task: image_to_video
  dtype: bf16
  lora: {rank: 16}
data:
  - {path: clips, resolution: 512, frames: 49, fps: 25}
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
