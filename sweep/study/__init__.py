"""A study's schema, and the loading and validation of study and site files."""
