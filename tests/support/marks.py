import pytest


def in_ci(cases, kept):
    """Parameters of which CI runs `kept`. The others wait for the exhaustive run."""
    assert all(case in cases for case in kept)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in kept else pytest.mark.exhaustive,
        )
        for case in cases
    ]
