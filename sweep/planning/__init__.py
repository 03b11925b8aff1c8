"""The expansion of a `Study` into a `StudyPlan`, and the Ray Tune adapter."""
