"""A sweep notices that a file of its job has been edited."""

import pytest

from flame.config.loading import load_config
from flame.errors import UserError
from flame.run_folder import METRICS_FILE
from flame.tools.sweep.grid import make_runs
from tests.engine.resume.test_fingerprints import WEIGHTS, save
from tests.support.recipes import recipe, stage, write_inputs


@pytest.mark.parametrize(
    ("edited", "key"), [("one", "distill.teacher"), ("two", "stages.late.distill.teacher")]
)
def test_any_stages_teacher_counts_with_all_its_tensors(tmp_path, monkeypatch, edited, key):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    for name in ("one", "two"):
        save(tmp_path / name, WEIGHTS)
    stages = stage("early", "steps = 1"), stage("late", "steps = 1", 'distill.teacher = "two"')
    argv = [recipe("r", *stages, distill='teacher = "one"', validation='dataset = "held.jsonl"')]

    def planned():
        return make_runs(load_config(argv), argv, [], 1, lambda config: 1)[0]

    (run := planned()).claim_folder()
    (run.folder / METRICS_FILE).write_text('{"step": 1, "loss": 1.0}\n')
    planned().require_same_settings(True)
    save(tmp_path / edited, WEIGHTS | {"gate": WEIGHTS["gate"] + 1})
    with pytest.raises(UserError, match=f"other contents in the files of {key}\\. Restore"):
        planned().require_same_settings(True)
