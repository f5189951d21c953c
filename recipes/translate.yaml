# Defaults of `norglm translate`. Set data= and columns=[...].
stage: translate
out: runs/translate
model: facebook/nllb-200-distilled-600M     # For research only: CC BY-NC 4.0.
source: eng_Latn
target: nob_Latn
