"""How fast each tree is at each load, estimated from measurements of one tree at a time.

A round's time depends on the load but its acceptance does not, so the two are estimated apart. Both drift for all
trees together, as the machine gets busier or the text harder. The estimates of the idle trees therefore follow that
of the running one, and a tree that was tried at a bad moment is not judged by that moment.

The priors are loose: they were chosen on simulated machines, from those where no tree pays to those where all do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LOADS = 11  # 1, 2, up to 4, up to 8 and so on. The last holds all that are larger.
ROUND_NOISE, TIMING_NOISE = 0.55, 0.15  # Relative standard deviations: of one row's round, and of one call's time.


@dataclass
class _KalmanFilter:
    mean: np.ndarray
    covariance: np.ndarray
    drift: np.ndarray  # The covariance of the change from one measurement to the next.

    def measure(self, index: int, value: float, variance: float) -> None:
        covariance = self.covariance + self.drift
        gain = covariance[index] / (covariance[index, index] + variance)
        self.mean = self.mean + gain * (value - self.mean[index])
        self.covariance = covariance - np.outer(gain, covariance[index])


def _acceptance_prior(doublings: np.ndarray) -> _KalmanFilter:
    """Per tree. It grows ever more slowly with the nodes, by an amount that depends on the drafter and the text."""
    growth = doublings / (doublings + 4)
    together, apart = np.outer(growth, growth), np.minimum.outer(growth, growth) + 0.1 * np.diag(growth)
    return _KalmanFilter(1 + 3 * growth, 1.5**2 * together + 0.4**2 * apart, 0.06**2 * together + 0.01**2 * apart)


def _log_seconds_prior(doublings: np.ndarray) -> _KalmanFilter:
    """Per load and tree. Each doubling of the nodes adds some time, and about as much at a similar load."""
    loads, trees = np.arange(LOADS), len(doublings)
    together, apart = np.outer(doublings, doublings), np.minimum.outer(doublings, doublings) + 0.03 * np.eye(trees)
    costs = np.kron(0.85 ** np.abs(loads[:, None] - loads), 0.25**2 * together + 0.35**2 * apart)
    unknown_scale = np.kron(10**2 * np.eye(LOADS), np.ones((trees, trees)))
    machine_drift = 0.06**2
    return _KalmanFilter(np.tile(0.4 * doublings, LOADS), unknown_scale + costs, machine_drift + costs / 10_000)


class Speeds:
    """Trees are named by their index in `nodes`."""

    def __init__(self, nodes: Sequence[int]):
        self._nodes = nodes
        self._acceptance, self._log_seconds = _acceptance_prior(np.log2(nodes)), _log_seconds_prior(np.log2(nodes))
        self._warm: set[int] = set()

    def add_acceptance(self, tree: int, tokens: int, row_rounds: int) -> None:
        if self._nodes[tree] > 1:  # Plain rounds say nothing, and would only let doubt grow.
            noise = ROUND_NOISE * max(self._acceptance.mean[tree], 1)
            self._acceptance.measure(tree, tokens / row_rounds, noise**2 / row_rounds)

    def add_timing(self, tree: int, running: int, seconds: float) -> bool:
        """Whether it counted. A tree's first call at a load does not, since it also pays to compile and to resize."""
        entry = self._entries(running).start + tree
        if warm := entry in self._warm:
            self._log_seconds.measure(entry, math.log(seconds), TIMING_NOISE**2)
        self._warm.add(entry)
        return warm

    def standings(self, running: int) -> tuple[np.ndarray, np.ndarray]:
        """How far each tree's log speed is behind the best one's, and the standard deviation of that gap."""
        entries, acceptance = self._entries(running), np.maximum(self._acceptance.mean, 1)
        speed = np.log(acceptance) - self._log_seconds.mean[entries]
        covariance = self._acceptance.covariance / np.outer(acceptance, acceptance)
        covariance += self._log_seconds.covariance[entries, entries]
        best = np.argmax(speed)
        variance = np.diag(covariance) + covariance[best, best] - 2 * covariance[best]
        return speed[best] - speed, np.sqrt(np.maximum(variance, 0))

    def _entries(self, running: int) -> slice:
        load = min((running - 1).bit_length(), LOADS - 1)
        return slice(load * len(self._nodes), (load + 1) * len(self._nodes))
