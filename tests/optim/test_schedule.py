import pytest
import torch
import transformers

from flame.config.schema import ScheduleConfig
from flame.optim.schedule import lr_factor


def factors(steps, **settings):
    return [lr_factor(ScheduleConfig(**settings), step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("linear", "linear"), ("cosine", "cosine"), ("sqrt", "1-sqrt")]
)
def test_the_decay_equals_that_of_transformers(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = transformers.get_wsd_schedule(
        optimizer, 4, 10, num_training_steps=20, decay_type=theirs, min_lr_ratio=0.1
    )
    expected = [schedule.lr_lambdas[0](done) for done in range(4, 20)]
    found = factors(20, warmup_steps=4, decay_type=ours, decay_ratio=0.5, lr_min=0.1)
    assert found == pytest.approx([0.25, 0.5, 0.75, 1, *expected])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_steps": 0}, [1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 200}, [0.25, 0.5, 0.75, 1]),
        ({"warmup_fraction": 0.5, "decay_type": "constant"}, [0.5, 1, 1, 1]),
        ({"warmup_steps": 0, "decay_steps": 2}, [1, 1, 1, 0.5]),
        ({"warmup_steps": 0, "decay_ratio": 0.0}, [1, 1, 1, 1]),
        ({"warmup_steps": 2, "decay_steps": 99}, [0.5, 1, 1, 0.5]),
    ],
)
def test_lengths(settings, expected):
    assert factors(4, **settings) == expected
