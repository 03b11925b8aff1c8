"""Builders of the report's tables. They return `analysis.document` blocks, free of markup."""
