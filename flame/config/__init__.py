"""The typed job config. Imports no torch."""
