from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.evaluation.audit import audit


@dataclass(frozen=True)
class Audit:
    """Check a drafter, a growth rule or a verifier on a toy target. Exits with 1 if a check fails."""

    drafter: str | None = None
    """A name or module:attr. The default is to try both model and ngram."""
    verifier: str | None = None
    """A name or module:attr. The default is to try both match and rejection."""
    growth: str | None = None
    """A growth rule to try the drafter with: a name or module:attr."""
    coupled: bool = False
    """Let the drafter see the target's noise, even under a verifier that this biases."""
    family: str = "llama"
    """The toy target's model_type, such as qwen3_5_text for recurrent layers or gpt_oss for windows and experts."""
    growth_options: dict[str, Any] = field(default_factory=dict)
    drafter_options: dict[str, Any] = field(default_factory=dict)
    verifier_options: dict[str, Any] = field(default_factory=dict)


def main(arguments: Sequence[str]) -> int:
    options, passed = parse(Audit, "audit", arguments), True
    named = {"architecture": options.drafter_options.get("arch"), "growth": options.growth}
    extras = "".join(f", {kind} {name}" for kind, name in named.items() if name) + ", coupled" * options.coupled
    for drafter in [options.drafter] if options.drafter else ["model", "ngram"]:
        for verifier in (
            [options.verifier] if options.verifier else ["match"] if options.coupled else ["match", "rejection"]
        ):
            report = audit(
                drafter,
                verifier,
                drafter_options=options.drafter_options,
                verifier_options=options.verifier_options,
                growth=options.growth,
                growth_options=options.growth_options,
                coupled=options.coupled,
                family=options.family,
            )
            print(printable(f"drafter {drafter}, verifier {verifier}{extras}\n{report}\n"), flush=True)
            passed &= report.passed
    return int(not passed)
