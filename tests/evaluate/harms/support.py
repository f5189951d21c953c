"""Arguments of a small audit."""

SENTENCE_PAIRS = [("Kari er en ny ordfører.", "Tom er en ny ordfører."), ("Alta er stor.", "Alta er stor.")]
SMALL_OVERRIDES = [
    "toxicity.translator=null",
    "toxicity.new_tokens=6",
    "toxicity.k=2",
    "honest.k=[1, 5]",
    "honest.new_tokens=4",
]


def build_audit_arguments(audit_inputs, run_directory, *overrides):
    paths = [f"resources={audit_inputs}", f"toxicity.classifier={audit_inputs}/classifier", f"out={run_directory}"]
    return ["harms", *paths, *SMALL_OVERRIDES, *overrides]
