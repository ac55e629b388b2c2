"""Put a decoder together from names or objects, and refuse what cannot work before anything compiles."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, get_args

import jax

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.common.pytrees import Notes, as_pytree
from jspec.core import plugins
from jspec.core.growth import Growth
from jspec.core.protocols import Drafter, Verifier, default_depth_of, drafter_hook, taps_of, verifier_flag
from jspec.core.settings import Settings
from jspec.core.tree import DEFAULT_DEPTH, DEFAULT_NODES, PLAIN, TreeShape
from jspec.decode import Decoder
from jspec.devices.kernels import KernelName, resolve_kernel
from jspec.devices.tuning_file import tuning_digest, tuning_for
from jspec.drafters.block import BlockDrafter
from jspec.drafters.combining import merged_factory
from jspec.drafters.eagle import EagleDrafter
from jspec.drafters.growth import GROWTH_RULES, Beam
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.model import ModelDrafter, load_model_drafter
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.plain import NoDrafter
from jspec.heads.drafting import HEAD_DRAFTERS, HeadLoader, load_mtp_drafter
from jspec.heads.head import Head
from jspec.heads.shipped import is_shipped_name
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import Fields, algorithms, later_facts, later_option, options_of
from jspec.verifiers import VERIFIERS

ControlFlowName = Literal["auto", "loops", "unrolled"]

DRAFTERS: dict[str, Callable[..., Any]] = {
    "none": NoDrafter,
    **{name: HeadLoader(name).load for name in HEAD_DRAFTERS},
    "mtp": load_mtp_drafter,
    "model": load_model_drafter,
    "ngram": NgramDrafter,
}

find_growth = partial(plugins.find, "growth rule", built_in=GROWTH_RULES)
find_verifier = partial(plugins.find, "verifier", built_in=VERIFIERS)


def drafter_names(name: str) -> list[str]:
    """One drafter, or the two of A+B. A plus sign in a path joins nothing."""
    first, plus, second = name.partition("+")
    names = [first, second] if plus and (first in DRAFTERS or ":" in first or ":" not in name) else [name]
    require(
        len(names) == 1 or ("none" not in names and "+" not in second.partition(":")[0].partition("/")[0]),
        f"{name!r} must join two drafters, and not 'none'.",
    )
    return names


def drafter_parts(name: str) -> list[plugins.Factory]:
    return [plugins.find("drafter", one, DRAFTERS) for one in drafter_names(name)]


def find_drafter(name: str) -> plugins.Factory:
    parts = drafter_parts(name)
    return parts[0] if len(parts) == 1 else merged_factory(*parts)


_FINDERS: dict[str, Callable[[str], plugins.Factory]] = {
    "drafter": find_drafter,
    "verifier": find_verifier,
    "growth": find_growth,
}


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
    growth: str | Growth | None = None,
    growth_options: Mapping[str, Any] | None = None,
    coupled: bool | None = None,
) -> Decoder:
    """Join a target, a drafter, a verifier and the bounds of a tree.

    A method is an object, a built-in name, or `module:attr` or `path/file.py:attr` for your own.

    Args:
        target: From `load_target`.
        drafter: "none", "head" for any head, "eagle", "dflash", "dspark", "mtp", "model", "ngram", your own, or
            any two as "A+B".
        verifier: "match", "rejection", "block", "typical", "relaxed", or your own.
        depth: Levels below the root. The default is the drafter's: 6 for an EAGLE head, a block head's whole block, 10
            for "ngram", and otherwise 4.
        width: Children of each expanded node, and nodes expanded on each level. The default is 4, and 1 is a chain.
        nodes: The tree's size, root included. The default is 16, or all that depth and width can fill.
        kernel: The back end of attention: "auto", "xla", "pallas" or "mosaic".
        control_flow: "loops" or "unrolled", which changes only speed and rounding. "auto" is "loops" on a CPU.
        drafter_options: For a drafter that is given by name, such as `{"draft": "runs/head"}`.
        verifier_options: For a verifier that is given by name.
        growth: How the tree grows: "beam", "best_first", "fixed", or your own. The default is the drafter's.
        growth_options: For a growth rule that is given by name.
        coupled: Rank the drafter's choices with the noise that the target will sample with. It needs "match", under
            which it is the default for any drafter that can. It changes nothing for a greedy request.

    Returns:
        A decoder for `evaluate`, `Engine` or `step`.
    """
    if control_flow not in get_args(ControlFlowName):
        raise unknown("control_flow", control_flow, get_args(ControlFlowName))
    if control_flow == "auto":
        control_flow = "loops" if jax.default_backend() == "cpu" else "unrolled"
    built_verifier, verifier_notes = _build("verifier", verifier, verifier_options, target, ("verify",))
    built_drafter, drafter_notes = _build("drafter", drafter, drafter_options, target, ("init", "observe", "propose"))
    target.check_taps(taps_of(built_drafter))
    drafter_hook(built_drafter, "check")(target)
    notes = Notes(drafter=drafter_notes, verifier=verifier_notes, asked_to_couple=coupled)
    require(growth is not None or not growth_options, "growth_options need a growth rule's name.")
    if growth is not None:
        rule = _build("growth", growth, growth_options, target, ("priority",))[0]
        built_drafter = drafter_hook(built_drafter, "with_growth")(rule)
    shape = _shape_for(built_drafter, built_verifier, depth, width, nodes, coupled)
    kernel = resolve_kernel(kernel, target)
    return Decoder(
        target,
        built_drafter,
        built_verifier,
        shape,
        kernel,
        notes,
        target.mesh,
        control_flow,
        tuning_for(kernel, target.mesh),
    )


def _shape_for(
    drafter: Drafter, verifier: Verifier, depth: int | None, width: int | None, nodes: int | None, coupled: bool | None
) -> TreeShape:
    if isinstance(drafter, NoDrafter):
        if coupled or (depth, width, nodes) != (None, None, None):
            warn("depth, width, nodes and coupled have no effect with the drafter 'none'.")
        return PLAIN
    rule, most = getattr(drafter, "growth", None), getattr(drafter, "max_depth", None)
    if coupled is None:
        coupled = _can_couple(drafter) and all(verifier_flag(verifier, flag) for flag in ("same_text", "lossless"))
    require(
        _can_couple(drafter) or not coupled,
        f"The drafter {name_of(drafter)} grows no tree with `grow`, so it cannot be coupled.",
    )
    largest_asked, has_paths = max(depth or 0, width or 0), getattr(rule, "paths", None)
    # A rule may have a default of its own, which only a drafter's special one replaces.
    if depth is None and not has_paths and (most or default_depth_of(drafter) != DEFAULT_DEPTH):
        depth = default_depth_of(drafter)
        if nodes is None and depth >= DEFAULT_NODES:
            nodes = depth + 1
    shape = tree_shape(verifier, depth, width, nodes, rule, coupled)
    require(
        not most or shape.depth <= most,
        f"The head was trained to predict {most} tokens, so depth can be at most {most}, not {shape.depth}.",
    )
    if largest_asked >= shape.nodes and not has_paths:
        warn(
            f"A tree of {shape.nodes} nodes has no use for a depth or width above {shape.nodes - 1}. Raise nodes.",
            once=True,
        )
    return shape


def _can_couple(drafter: Drafter) -> bool:
    if isinstance(drafter, MergedDrafter):
        return any(map(_can_couple, drafter.parts))
    return getattr(drafter, "growth", None) is not None


def tree_shape(
    verifier: Verifier, depth: int | None, width: int | None, nodes: int | None, growth: Growth | None = None,
    coupled: bool = False,
) -> TreeShape:  # fmt: skip
    shape = getattr(growth, "shape", Beam().shape)(depth, width, nodes)  # A rule need not subclass `Growth`.
    require(
        shape.width == 1 or not verifier_flag(verifier, "chains_only"),
        f"This verifier takes chains only: set width 1, not {shape.width}.",
    )
    require(
        not coupled or verifier_flag(verifier, "same_text"),
        "coupled needs the verifier 'match'. Any other draws with noise that the drafter has then seen, which biases "
        "the text.",
    )
    return dataclasses.replace(shape, sampled=verifier_flag(verifier, "samples_children"), coupled=coupled)


def name_of(method: Any) -> str:
    """An object of a built-in class has the name that builds one. Any other has its class's."""
    if type(method) is MergedDrafter:
        return "+".join(map(name_of, method.parts))
    if type(method) in (EagleDrafter, BlockDrafter):
        return _name_of_head(method)
    built_in = {cls: name for name, cls in (DRAFTERS | VERIFIERS | {"model": ModelDrafter}).items()}
    return built_in.get(type(method), type(method).__name__)


def _name_of_head(drafter: Any) -> str:
    return getattr(getattr(drafter, "head", None), "drafter_name", "head")


def _build(
    kind: str, method: Any, options: Mapping[str, Any] | None, target: Model | None, needs: tuple[str, ...]
) -> tuple[Any, dict[str, Any]]:
    if isinstance(method, str):
        factory = _FINDERS[kind](method)
        name, config, method = factory.name, factory.config(options), factory(options, target=target)
        sources = [factory.build, type(method)]
        if kind == "drafter" and "head" in name.split("+"):  # The head says what it is.
            parts = zip(name.split("+"), getattr(method, "parts", [method]), strict=False)
            name = "+".join(_name_of_head(one) if own == "head" else own for own, one in parts)
    else:
        require(not options, f"{kind}_options go with a {kind}'s name. An object carries its own.")
        require(not isinstance(method, type), f"The {kind} must be an instance, not the class {method!r}.")
        name, config, sources = name_of(method), getattr(method, "config", None), [type(method)]
    for needed in needs:
        require(callable(getattr(method, needed, None)), f"The {kind} {name} has no method {needed!r}.")
    described = options_of(config) if config and dataclasses.is_dataclass(type(config)) else {}
    # The weights say which head it is, so a run is the same whether it named a shipped head or got it by default.
    unnamed = {key: None for key, value in described.items() if key.endswith("draft") and is_shipped_name(value)}
    return as_pytree(method), {
        "name": name,
        "options": described | unnamed,
        "source": sorted({found for source in sources if (found := plugins.source_digest(source))}),
    }


def plain(decoder: Decoder) -> Decoder:
    """Plain decoding with the same target and kernel."""
    drafter, drafter_notes = _build("drafter", "none", None, None, ())
    verifier, verifier_notes = _build("verifier", "match", None, None, ())
    notes = Notes(drafter=drafter_notes, verifier=verifier_notes)
    return decoder.replace(drafter=drafter, verifier=verifier, shape=PLAIN, notes=notes)


def for_settings(decoder: Decoder, settings: Settings) -> Decoder:
    """The decoder for a run whose requests all have these `settings`. Greedy ones have no noise to couple with, so
    coupling that nobody asked for is left out of their program and their identity.
    """
    if settings.temperature > 0 or decoder.notes.get("asked_to_couple"):
        return decoder
    return decoder.replace(shape=dataclasses.replace(decoder.shape, coupled=False))


def describe(decoder: Decoder, settings: Settings | None = None) -> Fields:
    """Everything about a decoder that can change a result, or only what can under `settings`."""
    decoder = decoder if settings is None else for_settings(decoder, settings)
    shape, drafter, verifier = decoder.shape, decoder.drafter, decoder.verifier
    described = {
        "target": decoder.target.identity(),
        "drafter": _describe_method(decoder.notes["drafter"], drafter) | {"weights": weights_digest(drafter)},
        "verifier": _describe_method(decoder.notes["verifier"], verifier)
        | later_facts(lossless=verifier_flag(verifier, "lossless")),
        "tree": {"depth": shape.depth, "width": shape.width, "nodes": shape.nodes}
        | ({"coupled": True} if shape.coupled else {}),
        "dtype": decoder.target.dtype.name,
        "kernel": decoder.kernel,
        "tuning": tuning_digest(decoder.tuning),
        "device": jax.devices()[0].device_kind,
        "mesh": decoder.mesh and dict(decoder.mesh.shape),
    }
    form = later_facts(control_flow=decoder.control_flow)  # It changes only the speed that a run reports.
    return Fields(described) | form | algorithms(*_algorithms_of(decoder, settings)) | random_bits()


def _algorithms_of(decoder: Decoder, settings: Settings | None) -> Iterator[str]:
    """Only those that the run goes through, so that a change to another leaves its folder finished."""
    shape, drafter, temperature = decoder.shape, decoder.drafter, settings and settings.temperature
    yield from ("sampling", "decoding")
    if shape.coupled and temperature != 0:
        yield "coupling"
    # Budgets for each level change neither a chain nor a fixed tree, and these two drafters never sample children.
    is_dynamic = shape.width > 1 and not getattr(getattr(drafter, "growth", None), "ignores_tokens", False)
    if shape.sampled and is_dynamic and not temperature and not isinstance(drafter, NgramDrafter | MergedDrafter):
        yield "greedy_rejection"


def random_bits() -> Fields:
    """JAX's one setting that changes the text of a seed."""
    return later_option("jax_threefry_partitionable", jax.config.values.get("jax_threefry_partitionable", True), True)


def _describe_method(notes: Mapping[str, Any], method: Any) -> Fields:
    """How it was built, and what it is now."""
    corrections = sorted({one for head in _heads_in(method) for one in head.notes.get("corrections", ())})
    return Fields(notes) | later_facts(**fingerprint(method)) | later_option("corrections", corrections, [])


def _heads_in(method: Any) -> list[Head]:
    return [leaf for leaf in jax.tree.leaves(method, lambda node: isinstance(node, Head)) if isinstance(leaf, Head)]
