# A custom classification task, whose classes are inferred from the data. Set data= to files with the columns text and label.
extends: lora
out: runs/sentiment
task:
  prompt: "{text}"
  label: label
train:
  batch_size: 16
