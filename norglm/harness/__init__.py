"""Runs the tasks of lm-evaluation-harness, such as NorEval's, on a loaded model.

variants = TaskCatalog(selection).select_variants()
task = LoadedTask(variants[0])                                     # Reads the dataset.
examples = task.build_examples(PromptOptions(num_fewshot=5))       # Needs no model, and is reusable.
records = task.score_examples(examples, HarnessBackend(model, tokenizer).answer_requests)
scores = task.aggregate_records(records)

Only `backend` and `validation` import torch. `config`, `definitions` and `task_info` do not import the harness, and the
`validation` modules import it only for a recipe with benchmarks.
"""
