# Paraphrase detection. Columns: text_a, text_b, label.
extends: lora
data: NorGLM/NO-MRPC
out: runs/lora-mrpc
task:
  name: mrpc
