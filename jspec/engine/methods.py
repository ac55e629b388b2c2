"""Put a decoder together from names or objects, and refuse what cannot work before anything compiles."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, get_args

import jax

from jspec import plugins
from jspec.console import warn
from jspec.decode import Decoder
from jspec.drafters import DRAFTERS
from jspec.drafters.plain import NoDrafter
from jspec.engine.kernels import KernelName, resolve_kernel
from jspec.engine.tuning_file import tuning_digest, tuning_for
from jspec.errors import require, unknown
from jspec.fingerprints import fingerprint
from jspec.identity import Fields, algorithms, later_facts, later_option, options_of
from jspec.models.head import Head
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.protocols import Drafter, Verifier, taps_of, trait
from jspec.pytrees import Notes, as_pytree
from jspec.tree import PLAIN, TreeShape
from jspec.verifiers import VERIFIERS

DEFAULT_DEPTH = DEFAULT_WIDTH = 4
ControlFlowName = Literal["auto", "loops", "unrolled"]

find_drafter = partial(plugins.find, "drafter", built_in=DRAFTERS)
find_verifier = partial(plugins.find, "verifier", built_in=VERIFIERS)


def build_decoder(
    target: Model,
    drafter: str | Drafter = "none",
    verifier: str | Verifier = "match",
    *,
    depth: int | None = None,
    width: int | None = None,
    nodes: int | None = None,
    kernel: KernelName = "auto",
    control_flow: ControlFlowName = "auto",
    drafter_options: Mapping[str, Any] | None = None,
    verifier_options: Mapping[str, Any] | None = None,
) -> Decoder:
    """A drafter or verifier is an object, or a name with its options. Depth and width default to 4.

    `control_flow` changes only speed: "auto" is "loops" on a CPU and "unrolled" elsewhere.
    """
    if control_flow not in get_args(ControlFlowName):
        raise unknown("control_flow", control_flow, get_args(ControlFlowName))
    if control_flow == "auto":
        control_flow = "loops" if jax.default_backend() == "cpu" else "unrolled"
    built_verifier, verifier_notes = _build("verifier", verifier, verifier_options, target, ("verify",))
    shape = tree_shape(built_verifier, depth, width, nodes) if drafter != "none" else PLAIN
    built_drafter, drafter_notes = _build("drafter", drafter, drafter_options, target, ("init", "observe", "propose"))
    if isinstance(built_drafter, NoDrafter):
        shape = PLAIN
        if (depth, width, nodes) != (None, None, None):
            warn("depth, width and nodes have no effect with the drafter 'none'.")
    elif max(depth or 0, width or 0) >= shape.nodes:
        warn(
            f"A tree of {shape.nodes} nodes has no use for a depth or width above {shape.nodes - 1}. Set nodes.",
            once=True,
        )
    target.check_taps(taps_of(built_drafter))
    getattr(built_drafter, "check", lambda _: None)(target)
    notes = Notes(drafter=drafter_notes, verifier=verifier_notes)
    kernel = resolve_kernel(kernel, target)
    return Decoder(
        target, built_drafter, built_verifier, shape, kernel, notes, target.mesh, control_flow, tuning_for(kernel)
    )


def tree_shape(verifier: Verifier, depth: int | None, width: int | None, nodes: int | None) -> TreeShape:
    depth, width = DEFAULT_DEPTH if depth is None else depth, DEFAULT_WIDTH if width is None else width
    require(
        width == 1 or not trait(verifier, "chains_only"), f"This verifier takes chains only: set width 1, not {width}."
    )
    return TreeShape.checked(depth, width, nodes, trait(verifier, "samples_children"))


def _build(
    kind: str, method: Any, options: Mapping[str, Any] | None, target: Model, needs: tuple[str, ...]
) -> tuple[Any, dict[str, Any]]:
    if isinstance(method, str):
        factory = (find_drafter if kind == "drafter" else find_verifier)(method)
        name, config, method = factory.name, factory.config(options), factory(options, target=target)
        sources = [factory.build, type(method)]
    else:
        require(not options, f"{kind}_options go with a {kind}'s name. An object carries its own.")
        require(not isinstance(method, type), f"The {kind} must be an instance, not the class {method!r}.")
        name, config, sources = type(method).__name__, getattr(method, "config", None), [type(method)]
    for needed in needs:
        require(callable(getattr(method, needed, None)), f"The {kind} {name} has no method {needed!r}.")
    return as_pytree(method), {
        "name": name,
        "options": options_of(config) if config and dataclasses.is_dataclass(type(config)) else {},
        "source": sorted({found for source in sources if (found := plugins.source_digest(source))}),
    }


def plain(decoder: Decoder) -> Decoder:
    """Plain decoding with the same target and kernel."""
    return build_decoder(model_of(decoder), kernel=decoder.kernel, control_flow=decoder.control_flow)


def model_of(decoder: Decoder) -> Model:
    return decoder.target  # type: ignore[return-value]


def describe(decoder: Decoder) -> Fields:
    """Everything about a decoder that can change a result."""
    shape, drafter, verifier = decoder.shape, decoder.drafter, decoder.verifier
    described = {
        "target": model_of(decoder).identity(),
        "drafter": _describe_method(decoder.notes["drafter"], drafter) | {"weights": weights_digest(drafter)},
        "verifier": _describe_method(decoder.notes["verifier"], verifier) | {"lossless": trait(verifier, "lossless")},
        "tree": {"depth": shape.depth, "width": shape.width, "nodes": shape.nodes},
        "dtype": model_of(decoder).dtype.name,
        "kernel": decoder.kernel,
        "tuning": tuning_digest(decoder.tuning),
        "device": jax.devices()[0].device_kind,
        "mesh": decoder.mesh and dict(decoder.mesh.shape),
    }
    form = later_facts(control_flow=decoder.control_flow)  # It changes only the speed that a run reports.
    return Fields(described) | form | algorithms("sampling", "decoding") | random_bits()


def random_bits() -> Fields:
    """JAX's one setting that changes the text of a seed."""
    return later_option("jax_threefry_partitionable", jax.config.values.get("jax_threefry_partitionable", True), True)


def _describe_method(notes: Mapping[str, Any], method: Any) -> Fields:
    """How it was built, and what it is now."""
    corrections = sorted({one for head in _heads_in(method) for one in head.notes.get("corrections", ())})
    return Fields(notes) | later_facts(**fingerprint(method)) | later_option("corrections", corrections, [])


def _heads_in(method: Any) -> list[Head]:
    return [leaf for leaf in jax.tree.leaves(method, lambda node: isinstance(node, Head)) if isinstance(leaf, Head)]
