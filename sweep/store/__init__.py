"""The files of a run directory: their paths, their formats, and how each is read and written."""
