"""FP8 and MXFP4 tensors, widened as they are read. jspec computes with no quantised weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jspec.common.errors import JspecError, require
from jspec.models.weights import Stored

_FLOAT8, _BYTES = ("F8_E4M3", "F8_E5M2"), ("I8", "U8")
_SCALES = ("_scale_inv", "_scale")  # Both multiply, whatever the first one's name says.
_FOR_ACTIVATIONS = (".input_scale", ".activation_scale", ".k_scale", ".v_scale")
_BYTE_VALUES = np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=-1).astype(np.uint8).view(jnp.float4_e2m1fn)


def quantisation_of(config: Mapping[str, Any], name: Any) -> str | None:
    """The kind: "FP8", "MXFP4" or None. Any other is refused."""
    if not (stated := config.get("quantization_config")):
        return None
    method = str(stated.get("quant_method", "an unnamed method")).lower()
    method += f" ({stated.get('format')})" if method == "compressed-tensors" else ""
    known = {"fp8": "FP8", "compressed-tensors (float-quantized)": "FP8", "mxfp4": "MXFP4"}
    require(
        method in known, f"{name} is quantised by {method}. jspec reads only FP8 and MXFP4, or unquantised weights."
    )
    return known[method]


def widened(tensors: Mapping[str, Stored], config: Mapping[str, Any], source: Any) -> dict[str, Stored]:
    """Each quantised tensor joined with its scales. A tensor that has scales is quantised."""
    found, block = dict(tensors), _stated_block(config.get("quantization_config") or {})
    for name, tensor in tensors.items():
        scales = next((name + ending for ending in _SCALES if name + ending in tensors), None)
        if tensor.dtype in _FLOAT8 and scales:
            sizes = _block_sizes(tensor.shape, tensors[scales].shape, block, f"{scales} in {source}")
            found[name] = Stored(tensor.shape, partial(_from_fp8, tensor, found.pop(scales), sizes))
        elif (stem := name.removesuffix("_blocks")) != name and f"{stem}_scales" in tensors:
            require(
                len(tensor.shape) == 4 and tensor.shape == (*tensors[f"{stem}_scales"].shape, 16),
                f"{name} in {source} has shape {tensor.shape}, which does not fit its scales.",
            )
            experts, outputs, blocks, _ = tensor.shape
            read = partial(_from_mxfp4, found.pop(name), found.pop(f"{stem}_scales"))
            found[stem] = Stored((experts, 32 * blocks, outputs), read)
        elif name.endswith(_FOR_ACTIVATIONS):
            del found[name]
    for name, tensor in found.items():
        if tensor.dtype in (*_FLOAT8, *_BYTES):
            raise JspecError(f"{name} in {source} is quantised ({tensor.dtype}), and has no FP8 or MXFP4 scales.")
    return found


def _stated_block(stated: Mapping[str, Any]) -> Any:
    groups = (
        (group.get("weights") or {}).get("block_structure") for group in (stated.get("config_groups") or {}).values()
    )
    return stated.get("weight_block_size") or next(filter(None, groups), None)


def _block_sizes(shape: tuple[int, ...], scales: tuple[int, ...], block: Any, what: str) -> tuple[int, ...]:
    """The rows and columns that share a scale: a block, a row, or the whole matrix."""
    for sizes in (*([tuple(block)] if block else ()), (1, shape[-1]), shape[-2:]):
        counts = tuple(-(-size // step) for size, step in zip(shape[-2:], sizes, strict=False))
        if scales == (*shape[:-2], *counts) or (counts[-1] == 1 and np.prod(scales) == np.prod((*shape[:-2], *counts))):
            return sizes
    raise JspecError(f"{what} has shape {scales}, which does not fit a weight of shape {shape} in blocks of {block}.")


def _factors(scales: Stored) -> np.ndarray:
    """A scale that is stored as a byte is a power of two."""
    array = scales.read()
    return (array.view(jnp.float8_e8m0fnu) if array.dtype == np.uint8 else array).astype(np.float32)


def _from_fp8(weight: Stored, scales: Stored, sizes: tuple[int, ...]) -> np.ndarray:
    rows, columns = (np.arange(size) // step for size, step in zip(weight.shape[-2:], sizes, strict=True))
    factors = _factors(scales).reshape(*weight.shape[:-2], rows[-1] + 1, columns[-1] + 1)
    return weight.read().astype(np.float32) * factors.take(rows, axis=-2).take(columns, axis=-1)


def _from_mxfp4(blocks: Stored, scales: Stored) -> np.ndarray:
    """Each byte holds two values, the low half first. bfloat16 holds every product exactly."""
    pairs = zip(blocks.read(), _factors(scales), strict=True)
    values = _BYTE_VALUES.astype(np.float32)
    experts = [(values[own] * factors[..., None, None]).astype(jnp.bfloat16) for own, factors in pairs]
    return np.stack(experts).reshape(*blocks.shape[:2], -1).swapaxes(1, 2)
