"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jspec.common.console import warn
from jspec.common.errors import require
from pallas_kernels.common import on_cpu
from pallas_kernels.tokenwise import rotate_halves

_REQUIRED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
    "proportional": (),
}
_OPTIONAL_KEYS = {
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "truncate"),
    "proportional": ("factor", "partial_rotary_factor"),
}


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings (Su et al., 2021, arXiv:2104.09864)."""

    theta: float = 10_000.0
    """The base of the frequencies."""
    kind: str = "default"
    """The scaling: "default", "linear", "llama3", "yarn" or "proportional". "none" rotates nothing."""
    scaling: tuple[tuple[str, float], ...] = ()
    """That scaling's options, as sorted pairs."""
    fraction: float = 1.0
    """The share of each head, from its start, that is rotated."""

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "Rope":
        """From a `config` of transformers 4 or 5."""
        given = config.get("rope_parameters") or config.get("rope_scaling") or {}
        # M-RoPE's options give an image's tokens three positions each. For text, all three are the same.
        given = {key: value for key, value in given.items() if value is not None and not key.startswith("mrope_")}
        theta = given.pop("rope_theta", None) or config.get("rope_theta") or cls.theta
        kind = given.pop("rope_type", given.pop("type", "default"))
        kind = "default" if kind == "mrope" else kind
        require(kind in _REQUIRED_KEYS, f"RoPE scaling {kind!r} is not supported, only {', '.join(_REQUIRED_KEYS)}.")
        if kind == "yarn":
            given.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
        fraction = given.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor") or 1
        require(0 < fraction <= 1, f"partial_rotary_factor must be above 0 and at most 1, not {fraction}.")
        if kind == "proportional":  # It pairs channels over the whole head, and stops the slowest pairs.
            given["partial_rotary_factor"], fraction = fraction, 1
        if given.pop("attn_factor", 1) != 1:
            warn("RoPE's attn_factor is ignored, as transformers ignores it. vLLM and SGLang apply it.", once=True)
        for key in _REQUIRED_KEYS[kind]:
            require(key in given, f"RoPE scaling {kind!r} needs {key!r} in the config.")
        for key in given:
            require(
                key in _REQUIRED_KEYS[kind] + _OPTIONAL_KEYS.get(kind, ()), f"RoPE option {key!r} is not supported."
            )
        return cls(float(theta), kind, tuple(sorted(given.items())), float(fraction))

    def to_json(self) -> dict[str, Any]:
        """As part of a Hugging Face config."""
        scaling = None if self.kind == "default" else {"rope_type": self.kind, **dict(self.scaling)}
        partly = {} if self.fraction == 1 else {"partial_rotary_factor": self.fraction}
        return {"rope_theta": self.theta, "rope_scaling": scaling} | partly

    def _frequencies(self, size: int) -> tuple[np.ndarray, float]:
        """Radians per position for each pair of channels, and the gain on the rotated vector."""
        base = 1 / np.float32(self.theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
        options = dict(self.scaling)
        factor, gain = options.get("factor", 1.0), 1.0
        original = options.get("original_max_position_embeddings", 0)
        kept: Any = 0.0  # The share of each frequency that is left unstretched.
        if self.kind == "llama3":
            low, high = options["low_freq_factor"], options["high_freq_factor"]
            kept = np.clip((original * base / (2 * math.pi) - low) / (high - low), 0, 1)
        elif self.kind == "yarn":
            first, last = (
                size * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
                for turns in (options.get("beta_fast", 32), options.get("beta_slow", 1))
            )
            if options.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, size - 1)
            kept = 1 - np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1)
            gain = options.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        elif self.kind == "proportional":
            base[int(options["partial_rotary_factor"] * size // 2) :] = 0
        return (base * kept + base / factor * (1 - kept)).astype(np.float32), gain

    @partial(jax.jit, static_argnums=0)
    def rotate(self, heads: Float[Array, "B T heads D"], positions: Int[Array, "B T"]) -> Float[Array, "B T heads D"]:
        """`heads` [B, T, heads, D], rotated for `positions` [B, T]."""
        if self.kind == "none":
            return heads
        if self.fraction < 1:
            size = int(heads.shape[-1] * self.fraction)
            rotated = replace(self, fraction=1.0).rotate(heads[..., :size], positions)
            return jnp.concatenate([rotated, heads[..., size:]], axis=-1)
        frequencies, gain = self._frequencies(heads.shape[-1])
        angles = positions[..., None, None].astype(jnp.float32) * frequencies
        return rotate_halves(heads, *(_computed_once(wave(angles), gain) for wave in (jnp.cos, jnp.sin)))


def _computed_once(wave: Array, gain: float) -> Array:
    """`gain * wave`, as a matrix product on a CPU, where XLA would otherwise compute it again for every layer."""
    if not on_cpu():
        return gain * wave
    return jnp.dot(wave, gain * np.eye(wave.shape[-1], dtype=np.float32), precision="highest")
