# The classifier for the paper's entailment score. Columns: evidence, claim, label.
# The paper used its own translation of VitaminC, so set data= to text pairs in Norwegian.
extends: lora
model: ltg/norbert
out: runs/entailment
task:
  name: entailment
method: full
train:
  epochs: 2
  batch_size: 32
optimizer:
  lr: 2e-5
  weight_decay: 0.01
