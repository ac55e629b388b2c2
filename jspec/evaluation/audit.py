"""Check a drafter and a verifier on a toy target, where the right answer can be enumerated."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jspec.build import build_decoder, find_drafter, find_verifier
from jspec.common.console import announced
from jspec.common.errors import JspecError, require
from jspec.core import plugins
from jspec.core.protocols import Drafter, Verifier, check_method
from jspec.decode import Decoder
from jspec.drafters.merged import MergedDrafter
from jspec.drafters.model import ModelDrafter
from jspec.evaluation.audit_checks import CHECKS, MAX_LENGTH, Runs, same_text
from jspec.evaluation.bias import Distance
from jspec.evaluation.toy import toy_model
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files.drafting import HEAD_DRAFTERS, drafter_of
from jspec.models.model import Model
from jspec.models.weights import named_variables


@dataclass(frozen=True)
class Check:
    name: str
    failure: str | None  # Why it failed, or None.


@dataclass(frozen=True)
class AuditReport:
    """What `audit` found. It is true if every check passed, and prints a line for each."""

    checks: tuple[Check, ...]
    """Each with its `name`, and a `failure` that is None or says why."""
    distances: tuple[Distance, ...] = ()
    """For a verifier that declares itself lossy, under each of three `settings`: the `total_variation` between its
    outputs of four tokens and the target's, and the `noise` that an exact rule would show."""

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return [check.name for check in self.checks if check.failure]

    @property
    def passed(self) -> bool:
        """Whether none failed."""
        return not self.failed

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [f"FAIL  {c.name}: {c.failure}" if c.failure else f"ok    {c.name}" for c in self.checks]
        return "\n".join([*lines, *map(str, self.distances)])


def audit(
    drafter: Any = "model",
    verifier: Any = "match",
    *,
    drafter_options: Mapping[str, Any] | None = None,
    verifier_options: Mapping[str, Any] | None = None,
    growth: Any = None,
    growth_options: Mapping[str, Any] | None = None,
    coupled: bool = False,
    family: str = "llama",
) -> AuditReport:
    """Check that a method is sound and lossless, on a toy target with five tokens whose outputs can be enumerated.

    Args:
        drafter: A name, an object, or a class or function that builds one from `target`. Built-in drafters get
            random weights.
        verifier: Likewise.
        drafter_options: For a drafter that is built here. For your own head, use "head" with `{"arch":
            "file.py:Class"}`.
        verifier_options: For a verifier that is built here.
        growth: A growth rule for the drafter, by name or as an object.
        growth_options: For a growth rule that is given by name.
        coupled: Let the drafter see the target's noise under any verifier, and not only under "match".
        family: The toy target's `model_type`, such as "qwen3_5_text" for recurrent layers or "gpt_oss" for windows
            and experts.

    Returns:
        The outcome of each check.
    """
    decoder = toy_decoder(drafter, verifier, drafter_options, verifier_options, growth, growth_options, coupled, family)
    checks = {name: check for name, check in CHECKS.items() if check is not same_text or decoder.verifier.same_text}
    runs = Runs(decoder, toy_model(family=family, max_positions=MAX_LENGTH))
    with announced("Compiling, and auditing on a toy target"):
        found = tuple(Check(name, _failure_of(check, runs)) for name, check in checks.items())
    return AuditReport(found, tuple(runs.distances))


def _failure_of(check: Callable[[Runs], None], runs: Runs) -> str | None:
    try:
        check(runs)
    except JspecError as error:
        return str(error)
    except Exception as error:  # Whatever a user's code raises is a finding.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        return f"{type(error).__name__}{where}: {str(error).partition(chr(10))[0]}"
    return None


def toy_decoder(
    drafter: Any, verifier: Any, drafter_options: Any = None, verifier_options: Any = None, growth: Any = None,
    growth_options: Any = None, coupled: bool = False, family: str = "llama",
) -> Decoder:  # fmt: skip
    """The decoder that `audit` checks."""
    target = toy_model(family=family)
    verifier = _build(verifier, find_verifier, verifier_options, target)
    drafter = _toy_drafter(drafter, drafter_options, target)
    check_method(verifier, Verifier)
    require(
        not getattr(drafter, "shared_tokens", None),
        "The audit checks that rows are independent, which with shared_tokens they are not. Leave it out.",
    )
    tree: dict[str, Any] = {"depth": 3, "width": 3, "nodes": 8}
    if (growth_options or {}).get("paths") or getattr(growth, "paths", None):
        tree = {}
    elif verifier.chains_only:
        tree |= {"width": 1, "nodes": 4}
    decoder = build_decoder(
        target, drafter, verifier, kernel="xla", growth=growth, growth_options=growth_options, **tree
    )
    return decoder.replace(shape=replace(decoder.shape, sampled=False, coupled=True)) if coupled else decoder


def _build(method: Any, find: Callable[[str], Any], options: Any, target: Model) -> Any:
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
