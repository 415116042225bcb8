"""`flame sweep`: a run for each combination of settings and each seed, and their ranking.

`axes` reads the settings from the command, `grid` makes the runs, and `running` trains or submits
them. `inputs` notices that a file was edited between two starts of a sweep, and `folder` reads a
sweep back without its command. `results` ranks the settings, with `tuning` for numeric keys,
`ablation` for single changes, and `picture` to draw them.
"""
