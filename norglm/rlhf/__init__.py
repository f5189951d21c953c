"""RLHF for summarisation. `stage.run_rlhf` runs a chain of `steps`, by default that of recipes/rlhf_summ.py."""
