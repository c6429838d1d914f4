# A class-conditional SiT-B from scratch, with the stack of SpeedrunDiT (2025). Give it a folder of classes:
#
#     diffusion-kit train speedrun data.0.path=imagenet/train devices=8 batch_size=32
#
# SpeedrunDiT uses the 32-channel INVAE at patch size 1. This has the usual VAE at patch size 2, for the same
# 256 tokens; so the shift by resolution is 1 here, where theirs is 1.41. It has not been trained at this size.
model:
  name: sit-b
  vae: {name: stabilityai/sd-vae-ft-ema}
  rms_norm: true
  qk_norm: true
  rope: true
  value_residual: true
data:
  - {path: pictures, resolution: [256, 256], flip: true}
objective: {shift: resolution}
addons:
  - {name: reg, encoder: facebook/dinov2-base, block: 1}  # the last dense block before the route
  - {name: sprint, grouped: false, path_drop: 0.05}  # as SpeedrunDiT has it
  - {name: contrastive}
optimizer: {name: adamw, lr: 1e-4}
clip_norm: 1.0
ema: {decay: 0.9999, warmup: true}
precision: bf16
tf32: true
batch_size: 256  # over all devices, so divide it by their number
steps: 400000
cache: {path: cache, dtype: fp16}  # 0.4 MB for each picture and flip: about 1 TB for ImageNet. cache=null for none
checkpoint: {every: 10000, keep: 3}
validation:
  every: 10000
  seeds: 4
  prompts:
    - {label: 0, sampler: sde, num_inference_steps: 250, guidance_scale: 2.5, guidance_t_max: 0.85}
    - {label: 1, sampler: sde, num_inference_steps: 250, guidance_scale: 2.5, guidance_t_max: 0.85}
