"""One shape for every round."""

import heapq
import json
from collections import Counter
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jspec.common.errors import JspecError, require
from jspec.core.growth import Candidates, Growth
from jspec.core.tree import MAX_NODES, TreeShape
from jspec.drafters.growth.best_first import BestFirst

Path = tuple[int, ...]


@dataclass(frozen=True)
class FixedConfig:
    """The options of `FixedShape`."""

    paths: str | tuple[tuple[int, ...], ...] | None = None
    """Each node as the ranks that lead to it, such as "[[0],[1],[0,0]]". The default fills depth, width and nodes."""


class FixedShape(Growth):
    """A static tree, as in Medusa (arXiv:2401.10774) and EAGLE-1 (arXiv:2401.15077).

    Args:
        config: Its paths. With none, it is the best tree for a drafter whose choice of rank r is right with the chance
            0.6 / (r + 1) ** 2.
    """

    ignores_tokens = True

    def __init__(self, config: FixedConfig | None = None):
        given = (config or FixedConfig()).paths
        self.paths = None if given is None else _checked(given)

    def shape(self, depth: int | None, width: int | None, nodes: int | None) -> TreeShape:
        paths = self.paths or _usual_paths(BestFirst().shape(depth, width, nodes))
        own = {"depth": max(map(len, paths)), "width": 1 + max(map(max, paths)), "nodes": 1 + len(paths)}
        for name, bound in (("depth", depth), ("width", width), ("nodes", nodes)):
            require(
                bound is None or own[name] <= bound, f"These paths need {name} {own[name]}, not {bound}. Leave it out."
            )
        parents = Counter(len(parent) for parent in {path[:-1] for path in paths})
        shape = TreeShape.checked(own["depth"], own["width"], own["nodes"], most=own["nodes"])
        return replace(shape, frontier=max(shape.width, *parents.values()))

    def priority(self, candidates: Candidates, shape: TreeShape) -> Float[Array, "B C"]:
        """A node's priority is minus its number, so its children can look themselves up by it."""
        paths = self.paths or _usual_paths(shape)
        parents = {path[:-1] for path in paths}
        in_order = sorted(paths, key=lambda path: (len(path), path not in parents, path))  # Parents must be expanded.
        numbers = {path: number for number, path in enumerate([(), *in_order])}
        table = np.full((len(numbers), 1 + max(map(max, paths))), -np.inf, np.float32)
        for path in paths:
            table[numbers[path[:-1]], path[-1]] = -numbers[path]
        parent = jnp.clip(-candidates.parent_priority, 0, len(table)).astype(int)
        return jnp.asarray(table).at[parent, candidates.ranks].get(mode="fill", fill_value=-jnp.inf)


def _checked(given: str | tuple[Path, ...]) -> tuple[Path, ...]:
    try:
        paths = {tuple(path) for path in (json.loads(given) if isinstance(given, str) else given)}
    except (ValueError, TypeError, RecursionError):
        paths = set()
    if not paths or not all(path and all(type(rank) is int and rank >= 0 for rank in path) for path in paths):
        raise JspecError(f"paths must list lists of ranks from 0, such as [[0],[1],[0,0]], not {given!r:.60}.")
    require(len(paths) < MAX_NODES, f"A tree has at most {MAX_NODES - 1} paths, not {len(paths)}.")
    for path in sorted(paths):
        require(len(path) == 1 or path[:-1] in paths, f"The path {list(path)} needs its parent {list(path[:-1])}.")
        # Sampled children are drawn in order, so leaving out an elder one would bias the text.
        elder = (*path[:-1], path[-1] - 1)
        require(path[-1] == 0 or elder in paths, f"The path {list(path)} needs its elder sibling {list(elder)}.")
    return tuple(sorted(paths))


def _usual_paths(shape: TreeShape) -> tuple[Path, ...]:
    found, heap = list[Path](), [(-1.0, Path())]
    while heap and len(found) < shape.nodes:
        chance, path = heapq.heappop(heap)
        found.append(path)
        for rank in range(shape.most_children if len(path) < shape.depth else 0):
            heapq.heappush(heap, (chance * 0.6 / (rank + 1) ** 2, (*path, rank)))
    return tuple(found[1:])
