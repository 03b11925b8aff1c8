"""Builders of the report's figures and image galleries. Only `plotting` imports Matplotlib."""
