# A stock UNet from scratch, on pictures with no labels. Its export is a DDPMPipeline.
# The rates were chosen in short runs of a UNet of 1.1M weights. This one has 36M, and has not been trained to the end.
# For another architecture, name a folder that holds its config.json.
model: {name: google/ddpm-cifar10-32, from_scratch: true}
data:
  - {path: pictures, resolution: [32, 32], flip: true}
optimizer:
  name: muon
  convolutions: true
  adjust_lr_fn: original  # an update is then the same share of a fresh weight at any width
  lr: 2e-2
  adamw_lr: 6e-3
  momentum: 0.9
  betas: [0.9, 0.95]
  weight_decay: 0.01
  ns_steps: 3  # on a CPU, the usual five are a large part of an update
  rules:
    - {match: time_embedding, muon: true}
schedule: {name: wsd, warmup: 20, decay: 0.6}
clip_norm: 1.0
ema: {sigma_rel: 0.05}
batch_size: 16
steps: 20000
validation: {every: 2000}
