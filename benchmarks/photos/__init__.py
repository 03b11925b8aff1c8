"""Benchmarks of `fsaug augment` on photographs and handwriting."""
