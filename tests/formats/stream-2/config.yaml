model:
  name: ../shards-1-model
  seed: 0
  prediction: flow
  lora: null
  dtype: null
data:
- path: ../stream-2-shards
  resolution: null
  buckets: null
  bucket_step: null
  bucket_range:
  - 256
  - 1024
  upscale: true
  crop: center
  flip: false
  channels: null
  background: white
  frames: null
  fps: null
  clip: start
  default_caption: null
  caption_prefix: ''
  caption_suffix: ''
  trigger_word: ''
  caption_lines: null
  caption_dropout: 0.0
  shuffle_tags: false
  keep_tags: 0
  transform: null
  repeats: 1
  share: null
  batch_size: null
  holdout: 0.0
  skip_broken: false
  skip_uncaptioned: false
  layout: null
  subfolders: true
  columns: null
  extras: null
  raw: false
  config: null
  split: null
  revision: null
  stream: false
  buffer: 4
steps: 2
epochs: null
batch_size: 3
accumulate: 1
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 0.0
  rules: []
schedule:
  name: constant
  warmup: 0
ema: null
objective:
  name: denoise
  condition_dropout: null
  loss: mse
  huber_delta: 1.0
  reduction: mean
  timesteps:
    name: uniform
  shift: null
  min_snr: null
  weighting: null
  coupling: null
addons: []
callbacks: []
cache: null
checkpoint:
  every: 1000
  keep: 2
resume_from: null
log:
  every: 1
  level: null
  gradients: false
  trackers: {}
  project: diffusion_kit
precision: null
trainable_dtype: fp32
loss_scale: null
clip_norm: null
clip_value: null
max_skipped: 10
gradient_checkpointing: false
compile: false
tf32: null
attention: null
devices: 1
parallel:
  name: ddp
cpu: true
workers: null
prefetch: 2
pin_memory: null
seed: 0
out: ../stream-2
progress: false
versions:
  python: 3.11.7
  diffusion-kit: 0.1.0
  torch: 2.13.0+cpu
  diffusers: 0.43.0
  accelerate: 1.16.0
  peft: 0.22.0
  datasets: 5.2.0
  numpy: 2.4.6
  pillow: 13.0.0
