# A class-conditional SiT of 7M weights from scratch, on the latents of a few thousand photographs, with REG.
# On one CPU core, it fills the cache in about 35 minutes, and trains in about an hour.
#
#     diffusion-kit train flowers data.0.path=flower_photos
#
# On a GPU, data.0.resolution=[256,256] takes it to 256 px, and precision=bf16 makes that quicker.
model:
  name: sit-nano
  vae: {name: stabilityai/sd-vae-ft-ema}
  patch_size: 2  # 16 tokens at 64 px, and 256 at 256 px
  depth: 6
  width: 256
  heads: 4
  qk_norm: true
  value_residual: true
data:
  - {path: flower_photos, resolution: [64, 64], flip: true, holdout: 0.05}
objective: {timesteps: logit_normal}
addons:
  - {name: reg, encoder: facebook/dinov2-small, head_width: 384}
optimizer:
  name: muon
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.05
  ns_steps: 3  # at this size, the usual five are a large part of an update
  rules:
    - {match: modulation, muon: false}
schedule: {name: wsd, warmup: 50, decay: 0.5}
clip_norm: 1.0
ema: {decay: 0.99, warmup: 1}  # a plain mean at first, so that a short run keeps none of its initial weights
tf32: true
batch_size: 128
steps: 2000
cache: {path: cache, dtype: fp16}
checkpoint: {every: 250, keep: 2}
validation: {every: 500, seeds: 3}
