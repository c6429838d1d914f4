# A LoRA that edits one reference.
# Each picture in pictures/ has the instruction as its caption, and its reference in references/, under the same name.
# These are starting values: the recipe has run only on a tiny model.
model: {name: black-forest-labs/FLUX.1-Kontext-dev, dtype: fp8, lora: {rank: 16}}
data:
  - {path: pictures, resolution: 768, columns: {reference: ../references}}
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
