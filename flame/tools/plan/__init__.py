"""Choosing a layout from estimates. Imports no torch."""
