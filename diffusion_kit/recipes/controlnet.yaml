# A ControlNet for SD 1.5, on pictures with captions. Each has its control picture under the same name in `controls`.
# These are starting values: the recipe has run only on a tiny model.
model: {name: stable-diffusion-v1-5/stable-diffusion-v1-5, dtype: bf16, controlnet: true}
data:
  - {path: pictures, columns: {control: ../controls}, resolution: 512, caption_dropout: 0.5, holdout: 0.01}
optimizer: {name: adamw, lr: 1e-5}
clip_norm: 1.0
precision: bf16
tf32: true
batch_size: 4
steps: 10000
gradient_checkpointing: true
cache: {path: cache, dtype: bf16}
validation: {every: 500}
checkpoint: {every: 500, keep: 3}
