"""`flame sweep`: a run for each combination of settings and each seed."""
