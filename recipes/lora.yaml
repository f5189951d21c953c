# The base of the fine-tuning recipes. Extend it with `data` and a custom `task`: see norquad.yaml and sentiment.yaml.
stage: finetune
model: NorGLM/NorGPT-3B
out: runs/lora

lora:                 # The paper's settings.
  rank: 16
  alpha: 32
  dropout: 0.05
  targets: attention

train:
  epochs: 1
  batch_size: 8
optimizer:
  lr: 5e-4           # docs/performance.md compares learning rates.
  weight_decay: 0
  beta2: 0.999
schedule:
  warmup_share: 0.03
checkpoint:
  every: 200
