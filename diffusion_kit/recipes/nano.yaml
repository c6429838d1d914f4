# A SiT of 1.3M weights from scratch, for small pictures in classes: the quickest start that we have found.
# It is tuned on CIFAR-10, for a few minutes on two cores and for sampling without guidance. For better pictures, raise steps.
#
#     diffusion-kit train nano data.0.path=pictures data.0.resolution=[32,32]
model:
  name: sit-nano
  spectral: true
  conv_width: 48
  conv_depth: 3
  patch_size: 4  # 64 tokens at 32 px
  depth: 6
  mimetic: true
data:
  - {path: "demo:fashion-mnist"}
objective:
  timesteps: {name: logit_normal, mean: -0.2, std: 1.5}
  condition_dropout: 0  # to sample with guidance, make this 0.1
optimizer:
  name: muon
  lr: 8e-3
  momentum: 0.85
  betas: [0.9, 0.95]
  weight_decay: 0.05
  ns_steps: 3  # at this size, the usual five are a large part of an update
  convolutions: true
  rules:
    - {match: convs|patch_embed|time_embed|out_proj, muon: true}
    - {match: class_embed, lr: 3e-2}
    - {match: modulation, muon: false, lr: 5e-4}
schedule: {name: wsd, warmup: 30, decay: 0.8}
clip_norm: 0.5
batch_size: 16
steps: 1600
