"""`norglm evaluate noreval`: NorEval and other tasks of lm-evaluation-harness."""
