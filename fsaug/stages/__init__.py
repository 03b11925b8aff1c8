"""The stages of the built-in pipeline. Each module connects training code to `sweep.Trial`."""
