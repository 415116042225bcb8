import pytest

from flame.commands import generate, plan
from flame.errors import UserError

TASKS = ["vision_language", "flow_matching"]


@pytest.mark.parametrize("task", TASKS)
def test_plan_names_a_task_that_it_cannot_estimate(task):
    with pytest.raises(UserError, match=f"flame plan takes .* this job is {task}"):
        plan.main(["--job.task", task, "--gpus", "8", "--memory", "80"])


@pytest.mark.parametrize("task", TASKS)
def test_generate_names_a_task_that_continues_no_text(tmp_path, task):
    (tmp_path / "job.toml").write_text(f'[job]\ntask = "{task}"\n')
    with pytest.raises(UserError, match=f"this job is {task}"):
        generate.main([str(tmp_path)])
