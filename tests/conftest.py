import os
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by subprocesses. Tests spend their time compiling, not running.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_force_host_platform_device_count=4"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def target():
    from tests.support.models import tiny_target

    return tiny_target()


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX compiles, or fetches a program from its cache on disk."""
    import jax.monitoring

    seen = []

    def note(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
