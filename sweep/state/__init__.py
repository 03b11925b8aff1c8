"""A run's state, rebuilt from its journals: jobs, attempts and the trial graph."""
