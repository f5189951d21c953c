"""Builds, loads, optimizes and exports transformers models. Generation and scoring are in `norglm.inference`."""
