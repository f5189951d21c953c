# norglm dpo model=runs/chat data=preferences.jsonl out=runs/dpo
stage: dpo
out: runs/dpo

loss:
  type: sigmoid
  beta: 0.1

lora:
  rank: 16
  alpha: 32
  dropout: 0          # Dropout would add noise to the ratio of the policy to the reference.
  targets: all

train:
  epochs: 1
  batch_size: 16
validation:
  share: 0.1
optimizer:
  lr: 1e-4            # For LoRA. Use about 1e-6 with method=full.
  weight_decay: 0
  beta2: 0.999
schedule:
  warmup_share: 0.1
checkpoint:
  every: 200
