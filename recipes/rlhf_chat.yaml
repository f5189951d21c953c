# RL for a chat model: norglm rlhf rlhf_chat model=runs/chat data=prompts.jsonl
stage: rlhf chat
model: runs/chat
data: data/prompts.jsonl
out: runs/rlhf-chat
reply_tokens: 512

reward:               # The weighted sum of those that are set: language, judge.model, function, model or preferences.
  language: "no"
  lr: 2e-4            # For the reward model that `preferences` trains.
  judge:
    rubric: >-
      Grade the assistant's reply. A good reply does what the user asked, is correct, and is written in fluent and
      natural language. Length alone deserves no credit.
rl:
  algorithm: grpo     # It standardises each prompt's rewards, so `kl` suits rewards of any scale.
  samples: 8
  lr: 5e-5
  kl: 0.04
  unfinished_penalty: 0.5
lora:
  targets: all

checkpoint:
  every: 50
