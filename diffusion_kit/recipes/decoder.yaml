# Tunes a VAE's decoder on pictures. For a pipeline's, add `subfolder: vae`.
# These are starting values: the terms have tuned this VAE only at 32 px, on a CPU.
model: {name: stabilityai/sd-vae-ft-ema}
data:
  - {path: pictures, resolution: 256, holdout: 0.01}
objective:  # the three terms of latent diffusion's decoders, with ResNet-50 in place of LPIPS
  name: decode
  loss: l1
  perceptual_network: microsoft/resnet-50
  perceptual_weight: 0.1
  adversarial_weight: 0.5  # 0 turns the critic off: a higher PSNR, and softer pictures
  adversarial_start: 0.1
  adaptive: true  # with precision fp16, set this to false, and lower adversarial_weight
optimizer: {name: adamw, lr: 1e-5, betas: [0.5, 0.9]}
precision: bf16
tf32: true
batch_size: 4
steps: 5000
ema: {decay: 0.995, warmup: 1}  # a plain mean at first, so that a short run keeps none of its initial weights
validation: {every: 500}
checkpoint: {every: 500, keep: 3}
