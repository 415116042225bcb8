"""A run or a stage in epochs trains on every record, and repeats none before its last step."""

import json
from collections import Counter
from unittest import mock

import pytest

from flame.cli import data
from flame.config.loading import load_config
from flame.engine.lengths import plan_stages
from flame.engine.plan import plan_run
from flame.errors import UserError
from tests.data.stream.test_prepacked import chats
from tests.support.chat import PLAIN
from tests.support.jobs import curve, read_metrics, run_tiny, tiny_job

STAGES = """
[[stages]]
name = "warm"
steps = 2
[[stages]]
name = "chat"
epochs = 1
"""


def chat_job(folder, **settings):
    folder.mkdir(exist_ok=True)
    usual = {
        "training__dataset": chats(folder / "chats.jsonl", 100),
        "training__steps": None,
        "training__seq_len": 128,
        "training__varlen": True,
        "training__global_batch_size": 8,
        "training__chat_template": PLAIN,
    }
    return tiny_job(folder, **usual | settings)


def records_of(capsys, run, first):
    """How often each record comes from a step on: in all, and before the run's last step."""
    last = read_metrics(run)[-1]["step"]
    capsys.readouterr()
    data.main(["show", f"--job.config_file={run}/job.toml", f"--from={first}", f"--to={last}"])
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    found = [(row["step"], origin["record"]) for row in rows for origin in row["origins"]]
    return Counter(record for _, record in found), Counter(r for step, r in found if step < last)


@pytest.mark.parametrize("has_stages", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_epoch_has_every_conversation(tmp_path, capsys, has_stages):
    (recipe := tmp_path / "stages.toml").write_text(STAGES)
    length = {"job__config_file": recipe} if has_stages else {"training__epochs": 1}
    assert run_tiny(chat_job(tmp_path, **length, training__stop_at_step=4)) == 0
    assert run_tiny(chat_job(tmp_path, **length), 2) == 0
    seen, early = records_of(capsys, tmp_path / "run", 3 if has_stages else 1)
    assert sorted(seen) == list(range(100)) and set(early.values()) == {1}


def test_a_resume_may_change_the_batch_and_epochs_but_not_the_rows(tmp_path, capsys):
    assert run_tiny(chat_job(tmp_path, training__epochs=0.5)) == 0
    with pytest.raises(UserError, match=r"within its training\.epochs.*later stage"):
        plan_run(load_config(chat_job(tmp_path, training__epochs=1, training__seq_len=256)), 1)
    assert run_tiny(chat_job(tmp_path, training__epochs=2, training__global_batch_size=5)) == 0
    seen, early = records_of(capsys, tmp_path / "run", 1)
    assert len(seen) == 100 and min(seen.values()) == max(early.values()) == 2


@pytest.mark.slow
def test_a_run_that_began_in_lanes_goes_on_in_them(tmp_path):
    with mock.patch("flame.engine.lengths._with_whole_epochs", lambda job, *_: job):
        (job,) = plan_run(load_config(chat_job(tmp_path, training__epochs=1)), 1).jobs
    assert run_tiny(chat_job(tmp_path / "whole", training__steps=job.training.steps)) == 0
    stopped = {"training__steps": job.training.steps, "training__stop_at_step": 2}
    assert run_tiny(chat_job(tmp_path / "stopped", **stopped)) == 0
    assert run_tiny(chat_job(tmp_path / "stopped", training__epochs=1)) == 0
    assert curve(tmp_path / "stopped/run") == curve(tmp_path / "whole/run")


def test_an_epoch_that_a_release_has_counted_keeps_its_rows_and_length():
    config = load_config(["--training.dataset=builtin-chat:train", "--training.epochs=1"])
    span = {"name": "", "start": 0, "end": 3, "schedule_start": 0, "schedule_end": 3}
    span |= {"epoch_tokens": {"8923aebe6da8b447": 5000}}
    state = {"spans": [span], "global_rows": 16}
    (job,) = plan_stages(config, 1, mock.Mock(state=state, steps_done=0), count=None)
    assert (job.training.steps, job.training.prepack) == (3, False)
    (job,) = plan_stages(config, 1, None, count=lambda job: 5000)
    assert job.training.prepack
