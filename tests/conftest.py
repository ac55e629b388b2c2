import contextlib
import gc
import os
from importlib import metadata
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by subprocesses. Tests spend their time compiling, not running.
FLAGS = ["--xla_force_host_platform_device_count=4", "--xla_backend_optimization_level=1"]
FLAGS += ["--xla_llvm_disable_expensive_passes=true", "--xla_cpu_parallel_codegen_split_count=1"]
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it no longer knows.
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(FLAGS)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
KEPT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jspec-ci"  # It outlives a checkout.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(KEPT / f"compiled-{metadata.version('jaxlib')}"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"  # Each core has a worker, and idle OpenMP threads spin.
if "PYTEST_XDIST_WORKER" in os.environ:  # The Makefile's allocator is for workers, not for what they start.
    os.environ.pop("LD_PRELOAD", None)
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Tracing makes millions of short-lived objects, and a worker holds millions more, which each full collection visits.
gc.set_threshold(100_000, 20, 100)

pytest.register_assert_rewrite("tests.support")

MARKS_BY_FOLDER = {
    **dict.fromkeys(
        ("decode", "drafters", "engine", "models", "training", "verifiers", "test_sharding.py"), "numerical"
    ),
    **dict.fromkeys(("kernels", "release", "test_compile_cache.py", "test_hosts.py", "test_memory.py"), "every_jax"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if mark := MARKS_BY_FOLDER.get(item.path.relative_to(Path(__file__).parent).parts[0]):
            item.add_marker(mark)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JSPEC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr("jspec.common.console._warned", set())


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program holds hundreds of memory maps, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        import jax

        jax.clear_caches()
        gc.collect()


@contextlib.contextmanager
def optimising():
    import jax

    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def optimised():
    """For the few tests that run far longer than they compile."""
    with optimising():
        yield


@pytest.fixture
def optimised_audit(monkeypatch):
    """An audit runs its round thousands of times, and its other programs only a few."""
    from jspec.evaluation.audit_checks import Runs

    monkeypatch.setattr(Runs, "checked_step", optimising()(Runs.checked_step))


@pytest.fixture(scope="module")
def one_batch_size():
    """An engine compiles a program for each size that its batch can shrink to. tests/engine covers the shrinking."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jspec.EngineConfig.compiled_sizes", property(lambda config: [config.batch_size or 1]))
        yield


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    from tests.support.stand_ins import use_stand_ins

    monkeypatch.chdir(tmp_path)
    use_stand_ins(monkeypatch)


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
