# NorEval, or other tasks of lm-evaluation-harness. Set model=, and num_fewshot=1 or 5. See docs/noreval.md.
stage: evaluate noreval
out: runs/noreval
