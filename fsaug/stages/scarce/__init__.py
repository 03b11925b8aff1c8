"""The stages in which `fsaug augment` differs from the paper's pipeline."""
