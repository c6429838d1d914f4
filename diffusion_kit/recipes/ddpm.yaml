# A LoRA on pictures, for a small unconditional model that trains on a CPU.
model: {name: google/ddpm-cifar10-32, lora: {rank: 16}}
data:
  - {path: pictures, resolution: [32, 32], flip: true}
optimizer: {name: adamw, lr: 1e-3}
batch_size: 16
steps: 300
validation: {every: 100}
checkpoint: {every: 100, keep: 3}
