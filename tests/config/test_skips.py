import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flame.config.skips import Skips
from flame.errors import UserError


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 6)), max_size=6))
def test_steps_take_the_batches_that_no_range_has(drawn):
    skips = Skips.of(f"{first}-{first + more}" for first, more in drawn)
    kept = [n for n in range(1, 99) if not any(0 <= n - first <= more for first, more in drawn)]
    assert [skips.batch_of(step) for step in range(1, len(kept) + 1)] == kept
    assert all(kept[step - 1] == each.stop for step, each in skips.by_step().items())
    assert Skips.of(skips.texts) == skips


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("120-82", "backwards. Write 82-120"),
        ("0-4", "count from 1"),
        ("82:120", "no range"),
        ("-4", "no range"),
        ("", "no range"),
        ("9" * 5000, "no range"),
        ("1-99999999999", "the limit is 1,000,000"),
    ],
    ids=lambda text: text[:12],
)
def test_what_is_no_range_is_refused(text, words):
    with pytest.raises(UserError, match=words):
        Skips.of([text])
