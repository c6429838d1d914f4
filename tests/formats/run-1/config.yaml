model:
  name: sit-nano
  channels: 1
  classes:
  - T-shirt/top
  - Trouser
  - Pullover
  - Dress
  - Coat
  - Sandal
  - Shirt
  - Sneaker
  - Bag
  - Ankle boot
  depth: 1
  width: 8
  heads: 1
  patch_size: 4
  seed: 0
  prediction: flow
  lora: null
data:
- path: demo:fashion-mnist
  resolution:
  - 8
  - 8
  repeats: 1
  holdout: 0.0
  channels: null
  columns: null
steps: 2
epochs: null
batch_size: 2
accumulate: 1
optimizer:
  name: adamw
  lr: 0.1
  weight_decay: 0.0
  rules:
  - match: blocks
    lr: 0.2
schedule:
  name: linear
  warmup: 0
ema:
  decay: 0.5
objective:
  name: denoise
  condition_dropout: null
addons:
- name: tread
  ratio: 0.5
  start: 0
  end: 0
callbacks:
- name: validate
  prompts:
  - label: Bag
    num_inference_steps: 1
  every: 250
  seeds: 1
precision: fp32
devices: 1
parallel: ddp
cpu: false
workers: 0
seed: 0
out: .
progress: false
versions:
  diffusion-kit: 0.1.0
  torch: 2.13.0+cpu
  diffusers: 0.43.0
  accelerate: 1.16.0
  peft: 0.22.0
  datasets: 5.2.0
  numpy: 2.4.6
  pillow: 13.0.0
