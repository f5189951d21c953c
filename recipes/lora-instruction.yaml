# Instruction following. Columns: instruction, output, and optionally input.
# NO-Alpaca-Plus trains on the first 80% of NO-Alpaca. The rest, and its 110 instructions on Norway, are its test sets.
extends: lora
data: NbAiLab/norwegian-alpaca
out: runs/lora-instruction
task:
  name: instruction
