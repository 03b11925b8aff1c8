"""The functions behind `run`, `resume`, `cancel`, `plan` and `clean`."""
