"""One renderer for each output format. Each returns text and writes no file."""
