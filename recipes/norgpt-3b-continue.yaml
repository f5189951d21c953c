# NorGPT-3B-continue: the paper's 3B model, trained further on news and the National Library's text alone.
# The paper gives neither its token count nor its learning rate. This recipe uses a fifth of the first run's tokens,
# and a third of its peak learning rate.
extends: norgpt-3b
model: runs/norgpt-3b
data: data/norglm
out: runs/norgpt-3b-continue
seed: 1

weights:
  sources: {schibsted: 1, ncc: 1}
  other_sources: 0

train:
  tokens: 5e9

optimizer:
  lr: 5e-5

schedule:
  final_lr: 5e-6
