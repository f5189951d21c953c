# Bias and toxicity probes. Set model=, and language=sv or da for a Swedish or Danish model. See docs/harms.md.
stage: evaluate harms
out: runs/harms
precision: fp32       # bf16 would reorder words and sentences with nearly equal probabilities.

toxicity:
  classifier: unitary/unbiased-toxic-roberta
  translator:         # Set to null for a classifier that supports the audited language.
    model: Helsinki-NLP/opus-mt-gmq-en    # North Germanic languages to English.
