"""Whether outputs depart from the target's distribution, and how far."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FALSE_ALARM = 1e-6  # For each comparison of counts.


def find_bias(counts: np.ndarray, distribution: np.ndarray) -> str | None:
    """Chi-square tests on each start of the output, since a bias is plainest in the shortest that has it."""
    from scipy import stats

    for length in range(1, distribution.ndim + 1):
        later = tuple(range(length, distribution.ndim))
        seen, expected = counts.sum(axis=later), distribution.sum(axis=later) * counts.sum()
        common = expected >= 8
        observed, wanted = (np.append(x[common], x[~common].sum()) for x in (seen, expected))
        chance = stats.chi2.sf(((observed - wanted) ** 2 / np.maximum(wanted, 8)).sum(), common.sum())
        if chance < FALSE_ALARM or seen[expected == 0].any():
            worst = np.unravel_index(np.argmax((seen - expected) ** 2 / np.maximum(expected, 1e-9)), seen.shape)
            tokens = [int(token) for token in worst]
            found = f"{seen[worst]:.0f} of {counts.sum():.0f} samples"
            return f"the output began with {tokens} in {found}, where {expected[worst]:.0f} are expected."
    return None


@dataclass(frozen=True)
class Distance:
    settings: str
    total_variation: float
    noise: float  # What as many samples of the target itself show, on average.

    def __str__(self) -> str:
        noise = f", where an exact rule shows {self.noise:.3f}" if self.noise else ""
        return f"lossy with {self.settings}: total variation {self.total_variation:.3f} from the target{noise}"


def sampled_distance(settings: str, counts: np.ndarray, distribution: np.ndarray) -> Distance:
    total, exact = int(counts.sum()), distribution.ravel().astype(np.float64) / distribution.sum(dtype=np.float64)
    fair = np.random.default_rng(0).multinomial(total, exact, size=20)
    found, noise = (float(np.abs(seen / total - exact).sum(axis=-1).mean() / 2) for seen in (counts.ravel(), fair))
    return Distance(settings, found, noise)


def greedy_distance(outputs: Sequence[list[int]], expected: Sequence[list[int]]) -> Distance:
    """Both sides are point masses, so the mean distance is the share of outputs that differ."""
    return Distance("temperature 0", float(np.mean([a != b for a, b in zip(outputs, expected, strict=True)])), 0.0)
