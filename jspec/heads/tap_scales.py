"""Taps differ tenfold in size, so no one learning rate suits all of a head's `fc` until they are scaled alike."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jspec.heads.head import Fixed


class ScaledTaps:
    """For a head with `fc` and `feature_scale`. Powers of two move between the two without rounding."""

    fc: Any
    taps: Any
    notes: Any
    feature_scale: Fixed | None

    def _fc_input(self, features: Array) -> Array:
        return features

    def scaled(self, features: Array) -> Array:
        inputs = self._fc_input(features)
        return inputs if self.feature_scale is None else inputs * self.feature_scale[...]

    def calibrate(self, features: Array) -> None:
        taps = self._fc_input(features).astype(jnp.float32).reshape(len(features), len(self.taps), -1)
        typical = jnp.median(jnp.sqrt(jnp.mean(taps**2, axis=-1)), axis=0)
        scale = jnp.repeat(jnp.ldexp(1.0, -jnp.round(jnp.log2(typical + 1e-9)).astype(int)), taps.shape[-1])
        self.feature_scale = Fixed(scale)
        if self.notes.get("trained"):
            self.fc.weight[...] = self.fc.weight[...] / scale

    def finish(self) -> None:
        if self.feature_scale is not None:
            self.fc.weight[...] = self.fc.weight[...] * self.feature_scale[...]
            self.feature_scale = None
