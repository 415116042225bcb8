"""The two converter entry points."""
