import pytest

from experiments.training_memory import training_step_bytes


@pytest.mark.slow
def test_an_8b_target_trains_within_80_gb():
    assert 16e9 < training_step_bytes() < 80e9
