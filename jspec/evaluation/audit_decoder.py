"""The method that an audit checks, built for the toy target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jspec.build import build_decoder, find_drafter, find_verifier
from jspec.common.errors import require
from jspec.core import plugins
from jspec.core.protocols import Drafter, Verifier, check_method
from jspec.decode import Decoder
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.model import ModelDrafter
from jspec.evaluation.toy import toy_model
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files.drafting import HEAD_DRAFTERS, drafter_of
from jspec.models.model import Model
from jspec.models.weights import named_variables


def toy_decoder(
    drafter: Any, verifier: Any, *, drafter_options: Mapping[str, Any] | None = None,
    verifier_options: Mapping[str, Any] | None = None, growth: Any = None,
    growth_options: Mapping[str, Any] | None = None, coupled: bool = False, family: str = "llama",
) -> Decoder:  # fmt: skip
    """The decoder that `audit` checks."""
    target = toy_model(family=family)
    verifier = _build(verifier, find_verifier, verifier_options, target)
    drafter = _toy_drafter(drafter, drafter_options, target)
    check_method(verifier, Verifier)
    chain = verifier.chains_only
    tree: dict[str, Any] = {"depth": 3, "width": 1 if chain else 3, "nodes": 4 if chain else 8}
    decoder = build_decoder(
        target,
        drafter,
        verifier,
        **{} if (growth_options or {}).get("paths") or getattr(growth, "paths", None) else tree,
        kernel="xla",
        growth=growth,
        growth_options=growth_options,
    )
    return decoder.replace(shape=replace(decoder.shape, sampled=False, coupled=True)) if coupled else decoder


def _build(method: Any, find: Callable[[str], plugins.Factory], options: Any, target: Model) -> Any:
    if isinstance(method, str):
        return find(method)(options, target=target)
    is_factory = isinstance(method, type) or (callable(method) and not isinstance(method, Drafter | Verifier))
    return plugins.Factory(repr(method), method)(options, target=target) if is_factory else method


def _toy_drafter(drafter: Any, options: Any, target: Model) -> Any:
    if not isinstance(drafter, str):
        return _build(drafter, find_drafter, options, target)
    factory = find_drafter(drafter)
    parts = [_stand_in(part, own, target) for part, own in zip(factory.parts, factory.split(options), strict=True)]
    return parts[0] if len(parts) == 1 else MergedDrafter(*parts)


def _stand_in(factory: plugins.Factory, options: Any, target: Model) -> Any:
    """A built-in drafter that needs weights gets random ones that fit the toy target."""
    if factory.name not in (*HEAD_DRAFTERS, "model"):
        return factory(options, target=target)
    config = factory.config(options)
    require(config.draft is None, "The audit runs on a toy target with random weights, so it takes no draft.")
    if factory.name == "model":
        return ModelDrafter(toy_model(layers=1, seed=1), target, config.min_confidence)
    build = plugins.find("architecture", config.arch or HEAD_DRAFTERS[factory.name], ARCHITECTURES)
    head = build(
        getattr(build.build, "audit_options", {}), target=target, vocabulary=np.array([0, 1, 3, 4]), rngs=nnx.Rngs(0)
    )
    for variable in named_variables(head, nnx.Param).values():  # A part that starts at 0 would go unchecked.
        if variable.ndim == 2 and not variable[...].any():
            variable[...] = jax.random.normal(jax.random.key(0), variable.shape)
    return drafter_of(head, config)
