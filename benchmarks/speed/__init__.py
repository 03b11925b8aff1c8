"""Benchmarks of the built-in pipeline against a plain PyTorch baseline. See docs/speed.md."""
