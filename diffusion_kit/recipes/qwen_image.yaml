# A LoRA on pictures with captions. Its 20 billion weights nearly fill a 24 GB card in fp8.
# On such a card, add model.block_swap=11.
# These are starting values: the recipe has run only on a tiny model.
model: {name: Qwen/Qwen-Image, dtype: fp8, lora: {rank: 16}}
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
