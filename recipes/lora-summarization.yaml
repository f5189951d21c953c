# News summarization. Columns: article, and summary or positive_sample.
extends: lora
data: NorGLM/NO-CNN-DailyMail
out: runs/lora-summarization
task:
  name: summarization
