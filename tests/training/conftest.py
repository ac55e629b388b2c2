import pytest

import jspec

_DECIDING = "optimizer learning_rate steps warmup_steps lr_schedule weight_decay clip_norm betas"
_BUILT = {}


@pytest.fixture(scope="module", autouse=True)
def shared_optimizers():
    """An optimiser is a pair of new closures, so each run would trace the step again. Equal ones are shared instead."""
    build = jspec.TrainConfig.build_optimizer

    def shared(config):
        return _BUILT.setdefault(tuple(str(getattr(config, name)) for name in _DECIDING.split()), build(config))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jspec.TrainConfig, "build_optimizer", shared)
        yield
