"""Statistics, tables and figures of a study, and the files of its report.

`analysis.report.write_report` takes the records of `analysis.records`. This module imports nothing,
so that `analysis.settings` and `analysis.records` load without NumPy.
"""
