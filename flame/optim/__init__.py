"""Optimizers, schedules and the step guard."""
