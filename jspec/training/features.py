"""The target's features for packed rows: computed within the step, or read from a source."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Float

from jspec.common.console import progress, say
from jspec.common.errors import require
from jspec.common.memory import readable_size
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.data.sample import CorpusSample
from jspec.hidden_states.checks import check_source
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.outside import OutsideSource
from jspec.hidden_states.source import Source
from jspec.hidden_states.store import FeatureStore, feature_cache
from jspec.models.outline import Outline
from jspec.training.config import TrainConfig
from jspec.training.packing import Packing, Rows
from jspec.training.unroll import UnrolledAttention
from pallas_kernels.back_ends import Kernel

OWN_FOLDER = "features"  # In a run's folder, unless the user names another.
_CHECKED = 4  # Samples whose states are examined before the first step.


@partial(jax.jit, static_argnames=("taps", "kernel"))
@jax.named_scope("features")
def compute_features(target: Outline, rows: Rows, taps: Taps, kernel: Kernel = "xla") -> Float[Array, "B T F"]:
    """The taps, and after them the last hidden state, which gives the labels."""
    model = target.load()
    attend = UnrolledAttention(rows, kernel, windows=model.windows, mesh=model.mesh)
    return model.forward(rows.tokens, rows.positions, attend, (*taps, FINAL_TAP))[1]


def read_features(source: Source, rows: Rows, taps: Taps) -> Float[np.ndarray, "B T F"]:
    """As `compute_features`, but with zeros for padding and for each sample's last token, which nothing reads."""
    places, samples = zip(*_samples_in(rows), strict=True)
    found = list(source.read(samples, (*taps, FINAL_TAP)))
    features = np.zeros((*rows.tokens.shape, found[0].shape[-1]), found[0].dtype)
    for (row, start), states in zip(places, found, strict=True):
        features[row, start : start + len(states)] = states
    return features


def choose_source(
    target: Outline, outside: OutsideSource | None, taps: Taps, config: TrainConfig, out: Path, packing: Packing,
    rows_recur: bool,
) -> Source | None:  # fmt: skip
    """A cache, if the run asks for one or would gain from it, or else `outside`. With None, steps run the target."""
    folder, one_host = Path(config.feature_folder or out / OWN_FOLDER), jax.process_count() == 1
    require(config.features != "cache" or one_host, "On several hosts, features must be 'compute'.")
    size = len(packing) * packing.length * len({*taps, FINAL_TAP}) * target.hidden_size * 2  # In bfloat16.
    runs_here = config.hidden_states.hidden_states in (None, "transformers")
    pays = one_host and ((rows_recur and runs_here) or config.feature_folder) and _cache_pays(folder, size)
    if config.features == "cache" or (config.features == "auto" and pays):
        return feature_cache(folder, outside or LocalSource(target, packing.length))
    say(f"Features: {'read from hidden_states' if outside else 'computed by the target'} in every step.")
    return outside


def check_before_training(source: OutsideSource, packing: Packing, held_out: Sequence[CorpusSample]) -> None:
    """Refuse a source that lacks a sample of the run, or whose states are not the target's at the head's taps."""
    length = packing.length
    source.require_samples(one.token_ids[:length] for one in itertools.chain(held_out, packing.table))
    check_source(source, [(one.token_ids[:length], one.spans[0][0]) for one in packing.table.take(slice(_CHECKED))])


def _cache_pays(folder: Path, size: int) -> bool:
    """On a CPU, if the cache is there already or takes less than half of the free space."""
    nearest_existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    return jax.default_backend() == "cpu" and (folder.exists() or size < shutil.disk_usage(nearest_existing).free / 2)


def fill_cache(cache: FeatureStore, packing: Packing, rows: np.ndarray, taps: Taps) -> None:
    """Store the features of those samples in `rows` whose files are missing or damaged."""
    taps = (*taps, FINAL_TAP)
    missing = [ids for row in rows for _, ids in _samples_in(packing.rows([row])) if cache.missing([ids], taps)]
    size = cache.reserve(sum(map(len, missing)), taps)
    say(f"Features: cached in {cache.folder}, which takes {readable_size(size)} more.")
    with progress("Caching features", len(missing)) as update:
        for done, _ in enumerate(cache.add(missing, taps), start=1):
            update(done)


def _samples_in(rows: Rows) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Each sample's row and its start there, and its tokens."""
    for row, owners in enumerate(np.asarray(rows.samples)):
        for number in range(owners.max() + 1):
            places = np.flatnonzero(owners == number)
            yield (row, places[0]), np.asarray(rows.tokens[row, places])
