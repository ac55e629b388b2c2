"""What a bug report needs: the machine, the back ends and their checks, and a short timing."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import jax
from jax.extend.backend import get_backend

from jspec.build import build_decoder
from jspec.common.memory import readable_size
from jspec.common.versions import version_of
from jspec.core.settings import Settings
from jspec.decode import Decoder
from jspec.devices.driver import driver_version
from jspec.devices.head_shapes import head_shapes
from jspec.devices.kernel_checks import remembered_check
from jspec.devices.kernels import card_generation, resolve_kernel, why_not
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.heads.eagle_drafter import EagleDrafter
from jspec.heads.random_weights import LLAMA_8B, random_head, random_target
from jspec.models.loading import DTypeName, load_target, resolve_dtype
from jspec.models.model import Model
from jspec.models.weights import cast
from pallas_kernels import native
from pallas_kernels.back_ends import BACK_ENDS, GPU_KERNELS, Operation, back_end_for, fastest_for

FAILED = "FAILED"
_PACKAGES = ("jspec", "jax", "jaxlib", "flax", "optax", "transformers", "tokenizers", "huggingface_hub")
_SMALL_MODEL = LLAMA_8B | {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 3}
_SMALL_MODEL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_CONTEXT, _TOKENS = 128, 32


@dataclass(frozen=True)
class DoctorOptions:
    """Check this machine, and print what a bug report needs. Exits with 1 if a kernel fails its check."""

    target: str | None = None
    """The model to check the kernels for and to time. The default is a small random one, which needs no download."""
    dtype: DTypeName = "auto"


def examine(options: DoctorOptions) -> Iterator[tuple[str, str]]:
    """Each finding under its name, as soon as it is known, so that a crash leaves the earlier ones on the screen."""
    yield "system", f"{platform.platform()}, Python {platform.python_version()}"
    yield "versions", ", ".join(f"{name} {version_of(name)}" for name in _PACKAGES)
    yield "device", _describe_device()
    yield "install", describe_install()
    if options.target is None:
        target = random_target(_SMALL_MODEL, resolve_dtype(options.dtype))
    else:
        target = load_target(options.target, dtype=options.dtype)
    shape = f"{len(target.layers)} layers of size {target.hidden_size}, head size {target.layer_config.head_size}"
    yield "target", f"{options.target or 'random weights'}, {shape}, {target.dtype.name}"
    yield from _checks(target)
    decoder = build_decoder(target, EagleDrafter(cast(random_head(target), target.dtype)))
    for operation in get_args(Operation):
        kernel = resolve_kernel("auto", target, training=operation == "span_attention")
        yield (
            f"back end of {operation}",
            back_end_for(operation, kernel, max(one.key_size for one in head_shapes(target))),
        )
    yield "control flow", decoder.control_flow
    step = _seconds_per_round(build_decoder(target))
    yield "plain step", f"{1000 * step:.2f} ms"
    round = _seconds_per_round(decoder)
    yield "round", f"{1000 * round:.2f} ms, or {round / step:.2f} plain steps ({decoder.shape.nodes} nodes, EAGLE-3)"


def _describe_device() -> str:
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    details = [f"{jax.device_count()} x {device.device_kind}", " ".join(get_backend().platform_version.split())]
    details += [f"NVIDIA driver {driver_version()}"] if driver_version() else []
    return ", ".join(dict.fromkeys(details + ([f"{readable_size(memory)} for JAX"] if memory else [])))


def describe_install() -> str:
    """Whether this JAX can use the machine's card at its best, and if not, what to do."""
    generation = card_generation()
    if generation is None and driver_version():
        return (
            "JAX does not use this machine's NVIDIA GPU. Unless JAX_PLATFORMS or CUDA_VISIBLE_DEVICES hides it, JAX "
            "lacks its CUDA plug-in: in jspec's folder, run `pip install -e '.[cuda12]'`."
        )
    if generation is None:
        if need := native.missing():
            return f"lacks 'native', the fastest back end for a CPU, which needs {need}."
        return f"has 'native', the fastest back end for this device, with the vector path {native.vector_path()}"
    fastest = fastest_for(generation)
    if need := BACK_ENDS[fastest].missing():
        return (
            f"lacks {fastest!r}, the fastest back end for this card, which needs {need}. With Python 3.12 or newer, "
            "install into a new environment: in jspec's folder, delete .venv and run `make install PYTHON=python3.12`."
        )
    return f"has {fastest!r}, the fastest back end for this device"


def _checks(target: Model) -> Iterator[tuple[str, str]]:
    for kernel in GPU_KERNELS:
        if need := "a GPU" if card_generation() is None else why_not(kernel, target):
            yield f"check of {kernel}", f"not run, since it needs {need}"
            continue
        for purpose in ("decoding", "training"):
            failure = remembered_check(kernel, target, training=purpose == "training", again=True)
            yield f"check of {kernel}, {purpose}", f"{FAILED}: {failure}" if failure else "agrees with the reference"


def _seconds_per_round(decoder: Decoder) -> float:
    length = min(2 * _CONTEXT, decoder.target.max_positions)
    engine = Engine(decoder, EngineConfig(max_length=length))
    engine.warm_up()
    engine.generate([[0] * (length // 2)], Settings(max_new_tokens=_TOKENS, end_tokens=()))
    return engine.stats.seconds_per_round or float("nan")
