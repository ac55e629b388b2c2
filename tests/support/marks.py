import pytest


def slow(*cases):
    """These cases of a parametrised test, for `make test-all` only. A tuple is one case's arguments."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]
