"""Proving a job's layout against one process."""
