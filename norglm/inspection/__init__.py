"""`norglm inspect`: decodes the batch of one training step."""
