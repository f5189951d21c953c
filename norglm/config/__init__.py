"""Config classes, and the code that loads, validates and serializes them."""
