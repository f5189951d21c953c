# Yes/no questions about a passage. Columns: passage, question, label.
extends: lora
data: NorGLM/NO-BoolQ
out: runs/lora-boolq
task:
  name: boolq
