"""Aggregation of trial records over seeds: groups, paired comparisons and the conclusion."""
