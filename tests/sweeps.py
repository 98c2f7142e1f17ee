"""Leaves a sample of a test's cases in `make test`, and the rest to `make test-all`."""

import pytest


def sampled(cases, sample, name=str):
    """The cases, for ``parametrize``. Those whose names are not in ``sample`` sweep."""
    named = {name(case): case for case in cases}
    assert not set(sample) - named.keys(), "the sample names a case that is gone"
    return [
        pytest.param(case, id=key, marks=[] if key in sample else [pytest.mark.sweep])
        for key, case in named.items()
    ]


def by_name(item):
    return item.name


def swept(*values):
    """One case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.sweep)
