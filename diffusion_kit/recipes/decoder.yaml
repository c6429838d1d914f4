# Tunes a VAE's decoder on pictures. For a pipeline's, add `subfolder: vae`.
# These are starting values: the recipe has run only on a tiny model.
model: {name: stabilityai/sd-vae-ft-ema}
data:
  - {path: pictures, resolution: 256, holdout: 0.01}
objective: {name: decode, loss: mse}
optimizer: {name: adamw, lr: 1e-5}
precision: bf16
tf32: true
batch_size: 4
steps: 5000
ema: {decay: 0.995, warmup: 1}  # a plain mean at first, so that a short run keeps none of its initial weights
validation: {every: 500}
checkpoint: {every: 500, keep: 3}
