"""Check a drafter and a verifier on a toy target, where the right answer can be enumerated."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jspec.common.console import announced
from jspec.common.errors import JspecError
from jspec.evaluation.audit_checks import CHECKS, MAX_LENGTH, Runs, same_text
from jspec.evaluation.audit_decoder import toy_decoder
from jspec.evaluation.bias import Distance
from jspec.evaluation.toy import toy_model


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
    decoder = toy_decoder(
        drafter, verifier, drafter_options=drafter_options, verifier_options=verifier_options, growth=growth,
        growth_options=growth_options, coupled=coupled, family=family,
    )  # fmt: skip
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
