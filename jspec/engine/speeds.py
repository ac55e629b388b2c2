"""How fast each tree is at each load, estimated from measurements of one tree at a time.

A Kalman filter tracks each tree's acceptance length, and the log of its round's time at each load. The estimates are
correlated: when the machine gets busier or the text harder, all trees move together. So the idle trees' estimates
follow the running one's, and a tree that was tried at a bad moment is not judged by that moment.

The priors are loose: they were chosen on simulated machines, from those where no tree pays to those where all do.
"""

import math
from collections.abc import Sequence

import numpy as np

LOADS = 11  # 1, 2, up to 4, up to 8 and so on. The last holds all that are larger.
ROUND_NOISE, TIMING_NOISE = 0.55, 0.15  # Relative standard deviations: of one row's round, and of one call's time.

# A mean, its covariance, and the covariance of the change from one measurement to the next.
Prior = tuple[np.ndarray, np.ndarray, np.ndarray]


def _acceptance_prior(doublings: np.ndarray) -> Prior:
    """For each tree. It grows ever more slowly with the nodes, by as much as the drafter and the text allow."""
    growth = doublings / (doublings + 4)
    together, apart = np.outer(growth, growth), np.minimum.outer(growth, growth) + 0.1 * np.diag(growth)
    return 1 + 3 * growth, 1.5**2 * together + 0.4**2 * apart, 0.06**2 * together + 0.01**2 * apart


def _log_seconds_prior(doublings: np.ndarray) -> Prior:
    """For each load and tree. Each doubling of the nodes adds some time, and about as much at a similar load."""
    loads, trees = np.arange(LOADS), len(doublings)
    together, apart = np.outer(doublings, doublings), np.minimum.outer(doublings, doublings) + 0.03 * np.eye(trees)
    costs = np.kron(0.85 ** np.abs(loads[:, None] - loads), 0.25**2 * together + 0.35**2 * apart)
    unknown_scale = np.kron(10**2 * np.eye(LOADS), np.ones((trees, trees)))
    machine_drift = 0.06**2
    return np.tile(0.4 * doublings, LOADS), unknown_scale + costs, machine_drift + costs / 10_000


class Speeds:
    """Trees are named by their index in `nodes`. The state has their acceptance lengths first, and then the times."""

    def __init__(self, nodes: Sequence[int]):
        from scipy.linalg import block_diag  # Slow to import, and a fixed tree never needs it.

        means, covariances, drifts = zip(
            _acceptance_prior(np.log2(nodes)), _log_seconds_prior(np.log2(nodes)), strict=True
        )
        self._mean, self._covariance, self._drift = np.concatenate(means), block_diag(*covariances), block_diag(*drifts)
        self._nodes, self._lengths = nodes, slice(0, len(nodes))
        self._warm: set[int] = set()

    def add_acceptance(self, tree: int, tokens: int, row_rounds: int) -> None:
        if self._nodes[tree] > 1:  # Plain rounds say nothing, and would only let doubt grow.
            noise = ROUND_NOISE * max(self._mean[tree], 1)
            self._measure(tree, tokens / row_rounds, noise**2 / row_rounds, drifting=self._lengths)

    def add_timing(self, tree: int, running: int, seconds: float) -> bool:
        """Whether it counted. A tree's first call at a load does not, since it also pays to compile and to resize."""
        entry = self._times_at(running).start + tree
        if warm := entry in self._warm:
            self._measure(entry, math.log(seconds), TIMING_NOISE**2, drifting=slice(len(self._nodes), None))
        self._warm.add(entry)
        return warm

    def standings(self, running: int) -> tuple[np.ndarray, np.ndarray]:
        """How far each tree's log speed is behind the best one's, and the standard deviation of that gap."""
        lengths, times = self._lengths, self._times_at(running)
        acceptance = np.maximum(self._mean[lengths], 1)
        speed = np.log(acceptance) - self._mean[times]
        covariance = (
            self._covariance[lengths, lengths] / np.outer(acceptance, acceptance) + self._covariance[times, times]
        )
        best = np.argmax(speed)
        variance = np.diag(covariance) + covariance[best, best] - 2 * covariance[best]
        return speed[best] - speed, np.sqrt(np.maximum(variance, 0))

    def _measure(self, entry: int, value: float, variance: float, drifting: slice) -> None:
        self._covariance[drifting, drifting] += self._drift[drifting, drifting]
        gain = self._covariance[entry] / (self._covariance[entry, entry] + variance)
        self._mean += gain * (value - self._mean[entry])
        self._covariance -= np.outer(gain, self._covariance[entry])

    def _times_at(self, running: int) -> slice:
        load = min((running - 1).bit_length(), LOADS - 1)
        return slice((1 + load) * len(self._nodes), (2 + load) * len(self._nodes))
