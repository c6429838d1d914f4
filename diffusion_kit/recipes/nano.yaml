# A SiT of 1.5M weights from scratch, for small pictures in classes: the quickest way that we have found to a
# small classifier's score on Fashion-MNIST. Its pictures are speckled, and DINOv2 scores them far below a plain SiT's
# that trains for longer. It is tuned for 28x28 pixels, and for sampling without guidance.
#
#     diffusion-kit train nano data.0.path=pictures data.0.resolution=[28,28]
model:
  name: sit-nano
  patch_size: 10  # 9 tokens, where patches of 4 give 49
  depth: 5
  width: 120
  heads: 5
  value_residual: true
  mixture: 2  # without it, patches so large leave speckle
data:
  - {path: "demo:fashion-mnist"}
objective:
  timesteps: {name: logit_normal, mean: 0.0, std: 1.2}
  condition_dropout: 0  # to sample with guidance, make this 0.1
addons:
  - {name: contrastive, weight: 0.05}
  - {name: dispersive}
optimizer:
  name: muon
  lr: 1.2e-2
  adamw_lr: 1e-2
  momentum: 0.9
  betas: [0.9, 0.95]
  weight_decay: 0.05
  ns_steps: 3  # at this size, the usual five are a large part of an update
  rules:
    - {match: patch_embed, muon: true}
    - {match: time_embed, muon: true}
    - {match: out_proj, muon: true}
    - {match: class_embed, lr: 6e-2}
    - {match: modulation, muon: false}
schedule: {name: wsd, warmup: 30, decay: 0.8}
clip_norm: 0.5
ema: {decay: 0.99, warmup: 1}  # a plain mean at first, so that a short run keeps none of its initial weights
batch_size: 64
steps: 1200
