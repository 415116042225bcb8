from types import SimpleNamespace

import pytest

from flame.tools.results.ranking import verdict


def setting(losses, mean=0):
    return SimpleNamespace(losses=losses, mean=mean, diverged=0, per_run=lambda _: 1e9)


@pytest.mark.parametrize(("seeds", "critical"), [(2, 4.303), (3, 2.776), (7, 2.179), (16, 2.042)])
def test_the_margin_is_students(seeds, critical):
    """The critical values are a printed table's."""
    losses = [float(n) for n in range(seeds)]
    margin = critical * (2 * (seeds + 1) / 12) ** 0.5
    for gap, words in ((0.99 * margin, "cannot be told apart"), (1.01 * margin, "beats")):
        shifted = [[loss + shift for loss in losses] for shift in (0, gap)]
        assert words in verdict([setting(s) for s in shifted])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("best", "second", "words"),
    [
        (
            [1.0, 1.0],
            [2.0, 2.0],
            "beats the second: they differ by 1.0000, with a 95% margin of 0.0000",
        ),
        ([1.0, 1.0], [1.0, 1.0], "cannot be told apart"),
        # A pooled variance of 1, and t = 4.303.
        ([1.0, 1.0], [1.0, 3.0], "apart: they differ by 1.0000, with a 95% margin of 4.3027"),
    ],
)
def test_seeds_that_give_the_same_loss_get_a_verdict_and_no_warning(best, second, words):
    assert words in verdict([setting(s) for s in (best, second)])


def test_one_seed_gives_the_gap_and_no_judgement_of_it():
    said = verdict([setting([loss], loss) for loss in (1.0, 5.0)])
    assert "differ by 4.0000. One seed gives no estimate of the noise" in said
