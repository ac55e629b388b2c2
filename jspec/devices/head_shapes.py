"""The shapes of attention that a kernel must take, be checked on and be tuned for."""

from typing import Any

import jax
from flax import nnx

from jspec.models.mixer import Mixer
from jspec.models.target import Target
from pallas_kernels.common import HeadShape


def head_shapes(target: Target, drafter: Any = None) -> list[HeadShape]:
    """Those of the target's layers and the drafter's. One model can have several."""
    # A `Checkpoint` flattens to no layers, but has their shapes.
    own, sizes = _shapes_in(getattr(target, "shapes", target)), target.layer_config
    if not own and sizes:  # A recording has no layers, but heads are built to its sizes.
        own = {HeadShape.plain(sizes.heads, sizes.kv_heads, sizes.head_size)}
    return sorted(own | _shapes_in(drafter))


def _shapes_in(owner: Any) -> set[HeadShape]:
    # Flattening a half-width weight's variable would widen it.
    parts = jax.tree.leaves(owner, is_leaf=lambda part: isinstance(part, Mixer | nnx.Variable))
    return {part.head_shape for part in parts if isinstance(part, Mixer) and part.head_shape}
