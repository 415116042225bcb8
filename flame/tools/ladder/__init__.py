"""`flame ladder`: small copies of a job, the scaling law that they follow, and the job's forecast.

`shrinking` makes the small models, `plan` shares out the budget, and `runs` trains or submits them
as a sweep does. `law` fits, `forecast` adds the interval and the doubts, and `results`, `table` and
`picture` write them down.
"""
