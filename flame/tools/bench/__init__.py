"""Measuring speed and memory across settings, beside baselines."""
