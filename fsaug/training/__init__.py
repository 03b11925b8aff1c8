"""Training code in plain PyTorch. It does not import the harness, so it can be copied out."""
