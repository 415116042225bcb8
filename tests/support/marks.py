"""Parameters that are shared out between the default run, CI and the weekly exhaustive run."""

from importlib.util import find_spec

import pytest

needs_fla = pytest.mark.skipif(not find_spec("triton"), reason="triton is built only for Linux")


def tiers(quick, slow, exhaustive):
    """Each holds tuples of arguments, by the name of their case."""
    marked = ((quick, ()), (slow, pytest.mark.slow), (exhaustive, pytest.mark.exhaustive))
    return [
        pytest.param(*case, id=name, marks=mark)
        for cases, mark in marked
        for name, case in cases.items()
    ]


def in_ci(names, *kept):
    """A sweep over `names`, of which CI runs those that are `kept`."""
    assert set(kept) <= set(names)
    return [name if name in kept else exhaustive(name) for name in names]


def exhaustive(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.exhaustive)
