# A chat model, from conversations in the OpenAI, ShareGPT or Alpaca layout. Set model= and data=. See docs/chat.md.
extends: lora
out: runs/chat
task:
  name: chat

lora:
  targets: all        # Chat changes more of a model's behaviour than a single task does.
  dropout: 0          # One epoch does not overfit, and dropout costs time.
