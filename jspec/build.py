"""Put a decoder together from names or objects, and refuse what cannot work before anything compiles."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.common.half_width import halve, holds_halves
from jspec.common.pytrees import Notes, as_pytree
from jspec.common.sharding import DATA
from jspec.core import plugins
from jspec.core.growth import Growth
from jspec.core.logits_function import LogitsFunction, NodeText, PlainFunction, changed_logits
from jspec.core.protocols import Drafter, Verifier, check_method, claims_lossless, default_depth_of
from jspec.core.settings import MAX_END_TOKENS
from jspec.core.tree import DEFAULT_DEPTH, DEFAULT_NODES, PLAIN, TreeShape
from jspec.decode import Decoder
from jspec.devices.kernels import KernelName, resolve_kernel
from jspec.devices.tuning_file import tuning_for
from jspec.drafters.combining import DrafterFactory
from jspec.drafters.growth import GROWTH_RULES, Beam
from jspec.drafters.model import ModelDrafter, load_model_drafter
from jspec.drafters.ngram import NgramDrafter
from jspec.drafters.plain import NoDrafter
from jspec.heads.files.drafting import HEAD_DRAFTERS, HeadLoader, load_mtp_drafter
from jspec.models.checkpoint import loaded
from jspec.models.target import Target
from jspec.storage.fingerprints import source_digest
from jspec.storage.identity import options_of
from jspec.verifiers import VERIFIERS

ControlFlowName = Literal["auto", "loops", "unrolled"]

_NEEDS_MATCH = "{} needs the verifier 'match'. Under any other, a request's text would depend on the other requests."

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


def find_drafter(name: str) -> DrafterFactory:
    return DrafterFactory(tuple(plugins.find("drafter", one, DRAFTERS) for one in drafter_names(name)))


def find_logits_function(name: str) -> plugins.Factory:
    """It names the function itself, or what builds one: a class, or a function of only `config` and `target`."""
    found = plugins.find("logits function", name, {})
    if inspect.isclass(found.build) or inspect.signature(found.build).parameters.keys() <= {"config", "target"}:
        return found
    return plugins.Factory(name, lambda: found.build)


# For each kind of method: how to find one by name, and its base class.
_KINDS: dict[str, tuple[Callable[[str], Any], type]] = {
    "drafter": (find_drafter, Drafter),
    "verifier": (find_verifier, Verifier),
    "growth": (find_growth, Growth),
    "logits_function": (find_logits_function, LogitsFunction),
}


def build_decoder(
    target: Target,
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
    node_budget: int | None = None,
    logits_function: str | Callable[..., Any] | None = None,
    logits_function_options: Mapping[str, Any] | None = None,
) -> Decoder:
    """Join a target, a drafter, a verifier and the bounds of a tree.

    A method is an object, a built-in name, or `module:attr` or `path/file.py:attr` for your own.

    Args:
        target: From `load_target`.
        drafter: "none", "head" for any head, "eagle", "dflash", "dflash2", "dspark", "mtp", "assistant", "model",
            "ngram", your own, or any two as "A+B".
        verifier: "match", "rejection", "block", "typical", "relaxed", or your own.
        depth: Levels below the root. The default is the drafter's: 6 for an EAGLE head, a block head's whole block, 10
            for "ngram", and otherwise 4.
        width: Children of each expanded node, and nodes expanded on each level. The default is 4, and 1 is a chain.
        nodes: The tree's size, root included. The default is 16, or all that depth and width can fill.
        kernel: The back end of attention. On a CPU "auto" is "native", the C++, or "xla" where that cannot run. On a
            GPU it is the first of "mosaic", "pallas" and "xla" that suits the target and passes a check.
        control_flow: "loops" or "unrolled", which changes only speed and rounding. "auto" is "loops" on a CPU.
        drafter_options: For a drafter that is given by name, such as `{"draft": "runs/head"}`.
        verifier_options: For a verifier that is given by name.
        growth: How the tree grows: "beam", "best_first", "fixed", or your own. The default is the drafter's.
        growth_options: For a growth rule that is given by name.
        coupled: Rank the drafter's choices with the noise that the target will sample with. It needs "match", under
            which it is the default for any drafter that can. It changes nothing for a greedy request.
        node_budget: The nodes that all rows of a batch share in each round, roots included, by their chance of
            acceptance. `nodes` still bounds each row. It needs "match". The default gives each row its whole tree.
        logits_function: A function of `logits` [V] and a `NodeText` that returns the logits to sample from, or a
            `LogitsFunction`, or the name of either.
        logits_function_options: For a `LogitsFunction` that is given by name.

    Returns:
        A decoder for `evaluate`, `Engine` or `step`.
    """
    if control_flow not in get_args(ControlFlowName):
        raise unknown("control_flow", control_flow, get_args(ControlFlowName))
    if control_flow == "auto":
        control_flow = "loops" if jax.default_backend() == "cpu" else "unrolled"
    built_verifier, verifier_notes = _build("verifier", verifier, verifier_options, target)
    built_drafter, drafter_notes = _build("drafter", drafter, drafter_options, target)
    target.check_taps(tuple(built_drafter.taps))
    built_drafter.check(target)
    if holds_halves(built_drafter):  # Such as the embedding that it borrows, so the CPU back end is here.
        halve(built_drafter)
    notes = Notes(drafter=drafter_notes, verifier=verifier_notes, asked_to_couple=coupled)
    require(growth is not None or not growth_options, "growth_options need a growth rule's name.")
    if growth is not None:
        rule = _build("growth", growth, growth_options, target)[0]
        built_drafter = built_drafter.with_growth(rule)
    shape = _shape_for(built_drafter, built_verifier, depth, width, nodes, coupled)
    require(not built_drafter.shared_tokens or built_verifier.same_text, _NEEDS_MATCH.format("shared_tokens"))
    if node_budget is not None:
        _check_node_budget(node_budget, shape, built_verifier, target)
    require(logits_function is not None or not logits_function_options, "logits_function_options need its name.")
    function = None
    if logits_function is not None:
        function, notes["logits_function"] = _build("logits_function", logits_function, logits_function_options, target)
        _try_out(function, target)
    kernel = resolve_kernel(kernel, target, drafter=built_drafter)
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
        function,
        node_budget,
    )


def _check_node_budget(budget: int, shape: TreeShape, verifier: Verifier, target: Target) -> None:
    shards = target.mesh.shape[DATA] if target.mesh else 1
    require(shape != PLAIN, "node_budget needs a drafter, and this one is 'none'.")
    require(verifier.same_text, _NEEDS_MATCH.format("node_budget"))
    require(budget >= 1, f"node_budget must be at least 1, not {budget}.")
    require(budget % shards == 0, f"node_budget must be a multiple of data_parallel, which is {shards}, not {budget}.")


def _try_out(function: LogitsFunction, target: Target) -> None:
    tokens, length = jax.ShapeDtypeStruct((256,), jnp.int32), jax.ShapeDtypeStruct((), jnp.int32)
    text = NodeText(tokens, length, length, jax.ShapeDtypeStruct((MAX_END_TOKENS,), jnp.int32))  # type: ignore[arg-type]
    jax.eval_shape(changed_logits, function, jax.ShapeDtypeStruct((target.vocab_size,), jnp.float32), text)


def _shape_for(
    drafter: Drafter, verifier: Verifier, depth: int | None, width: int | None, nodes: int | None, coupled: bool | None
) -> TreeShape:
    if isinstance(drafter, NoDrafter):
        if coupled or (depth, width, nodes) != (None, None, None):
            warn("depth, width, nodes and coupled have no effect with the drafter 'none'.")
        return PLAIN
    rule, most = drafter.growth, drafter.max_depth
    if coupled is None:
        coupled = drafter.can_couple() and verifier.same_text and bool(claims_lossless(verifier))
    require(
        drafter.can_couple() or not coupled,
        f"The drafter {name_of(drafter)} grows no tree with `grow`, so it cannot be coupled.",
    )
    require(
        not coupled or verifier.same_text,
        "coupled needs the verifier 'match'. Any other draws with noise that the drafter has then seen, which biases "
        "the text.",
    )
    largest_asked, has_paths = max(depth or 0, width or 0), getattr(rule, "paths", None)
    # A rule may have a default of its own, which only a drafter's special one replaces.
    if depth is None and not has_paths and (most or default_depth_of(drafter) != DEFAULT_DEPTH):
        depth = default_depth_of(drafter)
        if nodes is None and depth >= DEFAULT_NODES:
            nodes = depth + 1
    shape = (rule or Beam()).shape(depth, width, nodes)
    require(
        shape.width == 1 or not verifier.chains_only,
        f"This verifier takes chains only: set width 1, not {shape.width}.",
    )
    require(
        not most or shape.depth <= most,
        f"The head was trained to predict {most} tokens, so depth can be at most {most}, not {shape.depth}.",
    )
    if largest_asked >= shape.nodes and not has_paths:
        warn(
            f"A tree of {shape.nodes} nodes has no use for a depth or width above {shape.nodes - 1}. Raise nodes.",
            once=True,
        )
    return dataclasses.replace(shape, sampled=verifier.samples_children, coupled=coupled)


def name_of(method: Any) -> str:
    """An object of a built-in class has the name that builds one. Any other has its class's."""
    is_built_in = type(method).__module__.startswith("jspec.")
    if is_built_in and hasattr(method, "parts"):
        return "+".join(map(name_of, method.parts))
    if is_built_in and hasattr(method, "head"):
        return _name_of_head(method)
    built_in = {cls: name for name, cls in (DRAFTERS | VERIFIERS | {"model": ModelDrafter}).items()}
    return built_in.get(type(method), getattr(method, "__name__", type(method).__name__))


def _name_of_head(drafter: Any) -> str:
    return getattr(getattr(drafter, "head", None), "drafter_name", "head")


def _build(kind: str, method: Any, options: Mapping[str, Any] | None, target: Target | None) -> tuple[Any, Any]:
    """The method, and notes for the manifest on how it was built."""
    find, base = _KINDS[kind]
    if isinstance(method, str):
        factory = find(method)
        name, values, method = factory.name, factory.values(options), factory(options, target=target)
        sources = [factory.build, type(method)]
        if kind == "drafter" and "head" in name.split("+"):  # The head says what it is.
            parts = zip(name.split("+"), getattr(method, "parts", [method]), strict=False)
            name = "+".join(_name_of_head(one) if own == "head" else own for own, one in parts)
    else:
        require(not options, f"{kind}_options go with a {kind}'s name. An object carries its own.")
        require(not isinstance(method, type), f"The {kind} must be an instance, not the class {method!r}.")
        config = getattr(method, "config", None)
        name, sources = name_of(method), [type(method)]
        values = options_of(config) if dataclasses.is_dataclass(type(config)) else {}
    if base is LogitsFunction and callable(method) and not isinstance(method, base):
        method = PlainFunction(method)
    check_method(method, base)
    source = sorted(filter(None, set(map(source_digest, sources))))
    return loaded(as_pytree(method)), {"name": name, "options": values, "source": source}


def plain(decoder: Decoder) -> Decoder:
    """Plain decoding with the same target, logits function and kernel."""
    drafter, drafter_notes = _build("drafter", "none", None, None)
    verifier, verifier_notes = _build("verifier", "match", None, None)
    notes = Notes(drafter=drafter_notes, verifier=verifier_notes, logits_function=decoder.notes.get("logits_function"))
    return decoder.replace(drafter=drafter, verifier=verifier, shape=PLAIN, notes=notes, node_budget=None)
