# Continued pretraining. Set model= to a hub id, a Hugging Face model directory or a norglm run.
# A corpus prepared with tokenizer.path=MODEL keeps the model's tokenizer. Any other corpus replaces its embeddings.
stage: pretrain
data: data/corpus
out: runs/continued

architecture:
  context: 2048

train:
  tokens: 1e9
  batch_size: 64

optimizer:
  lr: 5e-5

schedule:
  warmup_share: 0.02
  final_lr: 5e-6
