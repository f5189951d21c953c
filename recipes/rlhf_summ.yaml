# The settings of rlhf_summ.py and `norglm rlhf`. Columns: article, and summary or positive_sample.
stage: rlhf
model: NorGLM/NorGPT-3B
data: NorGLM/NO-CNN-DailyMail
out: runs/rlhf
task:
  name: summarization

sft:
  lr: 5e-4
candidates:
  count: 4
reward:
  encoder: ltg/norbert
  lr: 5e-4
rl:
  algorithm: rloo     # Or grpo, or dpo.
  samples: 4
  lr: 1e-4
  kl: 0.05

export_precision: fp32
checkpoint:
  every: 50
