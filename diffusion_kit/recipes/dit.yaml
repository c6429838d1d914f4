# A LoRA on a folder of classes. Meant for a 24 GB card.
# These are starting values: the recipe has run only on a tiny model.
model: {name: facebook/DiT-XL-2-256, dtype: bf16, lora: {rank: 16}}
data:
  - {path: pictures, resolution: [256, 256], flip: true}
optimizer: {name: adamw, lr: 1e-4}
schedule: {warmup: 50}
clip_norm: 1.0
precision: bf16
tf32: true
batch_size: 16
steps: 1500
gradient_checkpointing: true
cache: {path: cache, dtype: bf16}
checkpoint: {every: 250, keep: 3}
