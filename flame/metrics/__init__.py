"""What a run measures, and where that is written.

    Trainer.steps() -> StepReport -> Recorder -> metrics.jsonl (lines.py)
                       (report.py)  (recorder.py) -> TensorBoard and W&B (dashboards.py)
                                                  -> the terminal (progress.py)

A metric that is added as below reaches metrics.jsonl and every dashboard:

- of a step: an entry of `scalars`, where `Trainer.steps` makes the `StepReport`;
- from within a model's forward: a call of `flame.api.report`;
- a further term of the loss, summed over tokens: `with_term` (models/reports.py);
- over the steps since the last logged one, such as a speed: a total in `_Window`, which
  `Recorder.record` adds to and `Recorder._measure` turns into the metric;
- of a validation, if it follows from the loss: `Score.values`. Any other also needs a field of
  `Score`, which `Validator._score` (engine/validation.py) fills and `Score.pooled` combines;
- of a task of lm-eval: an entry of its `metric_list`, which engine/harness/suite.py passes on.

The terminal has room for few numbers. `progress_line` picks them from the line of metrics.jsonl.
"""
