"""Views of a run: `Results`, progress, logs, curves and the report."""
