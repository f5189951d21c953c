# NorLlama-3B's architecture, trained as norgpt-3b-fast. The learning rate and batch size are extrapolated.
extends: norgpt-3b-fast
out: runs/norllama-3b-fast

architecture:
  family: llama
  feed_forward: 6976
  tie_embeddings: false

optimizer:
  embedding_lr_scale: 10
