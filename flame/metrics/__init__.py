"""Measurement, and where it is written."""
