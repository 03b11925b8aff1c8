"""The controller, which assigns ready trials to jobs until the study has ended."""
