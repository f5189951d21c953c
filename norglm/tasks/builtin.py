"""The NLEBench tasks. Each list in `columns` has the field's own name first, then its names in published datasets."""

from typing import Any

# Entailment is class 0 in GLUE and class 1 in the paper's classifier, so these labels have no numeric aliases.
_ENTAILMENT_LABELS = [
    "not_entailment|not entailment|contradiction|neutral|refutes|not enough info",
    "entailment|supports",
]
_BOOLEAN_LABELS = ["false|0|no|nei|usann", "true|1|yes|ja|sann"]

TASKS: dict[str, dict[str, Any]] = {
    "summarization": {
        "prompt": "Artikkel:\n{article}\n\nSammendrag:",
        "answer": "summary",
        "columns": {"summary": ["summary", "positive_sample", "highlights"]},
    },
    "conversation": {"prompt": "Samtale:\n{prompt}\n\nSvar:", "answer": "answer", "cut": "start", "group": "id"},
    "instruction": {"prompt": "Oppgave:\n{instruction}\n{input}\n\nSvar:", "answer": "output", "optional": ["input"]},
    # Its rows are conversations. The model's chat template replaces the prompt.
    "chat": {"prompt": "{messages}", "answer": "reply"},
    # This entry only defines the columns. `norglm evaluate` derives four subtasks from them.
    "multi_qa": {"prompt": "{article}\n{question_answer}", "answer": "summary"},
    "boolq": {
        "prompt": "{passage} [SEP] {question}",
        "label": "label",
        "labels": _BOOLEAN_LABELS,
        "columns": {"label": ["label", "answer"]},
    },
    "qnli": {"prompt": "{premise} [SEP] {hypothesis}", "label": "label", "labels": _ENTAILMENT_LABELS},
    "mrpc": {
        "prompt": "{text_a} [SEP] {text_b}",
        "label": "label",
        "labels": [f"not_equivalent|{_BOOLEAN_LABELS[0]}", f"equivalent|{_BOOLEAN_LABELS[1]}"],
    },
    "entailment": {
        "prompt": "{evidence} [SEP] {claim}",
        "label": "label",
        "labels": _ENTAILMENT_LABELS,
        "columns": {"evidence": ["evidence", "premise"], "claim": ["claim", "hypothesis"]},
    },
}

# The prompts that NorGLM's released adapters were trained with. Each \n is a literal backslash and an n.
RELEASED_PROMPTS = {
    "summarization": r"Summarise the article:\n{article} |||\n",
    "conversation": r"Human: {prompt} Robot: |||\n",
    "instruction": "{instruction} {input} : ",
}

ALPACA_ID = "nbailab/norwegian-alpaca"
ALPACA_FILE_STEMS = ("alpaca_data_cleaned_norwegian-bokmaal", "norwegian_alpaca", "norwegian-alpaca")
"""The known file names of NO-Alpaca's JSON file, without the extension."""
ALPACA_TEST_RATIO = 0.2
"""NO-Alpaca has a single split. NLEBench tests on this fraction of its rows, taken from the end."""
