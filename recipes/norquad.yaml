# A custom generation task: question answering. Set data= to NorQuAD, with one question per row.
# `norglm evaluate nlebench model=runs/norquad data=TEST` reports exact match and token F1 against all answers.
extends: lora
out: runs/norquad
task:
  prompt: "{context}\n\nSpørsmål: {question}\nSvar:"
  answer: answers.text        # The text of each item in the column `answers`. Training uses the first.
