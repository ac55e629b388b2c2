from collections.abc import Sequence
from dataclasses import dataclass

from jspec.cli.parsing import parse
from jspec.common.console import printable
from jspec.common.options import changed, group, to_flat
from jspec.evaluation.audit import audit
from jspec.workflows.options import MethodOptions

_OFFERED = ("drafter", "verifier", "growth", "coupled", "drafter_options", "verifier_options", "growth_options")


@dataclass(frozen=True)
class Audit:
    """Check a drafter, a growth rule or a verifier on a toy target. Exits with 1 if a check fails.

    With no --drafter it tries model and ngram, and with no --verifier, match and rejection. Here --coupled is allowed
    under any verifier, to show the bias that it causes.
    """

    method: MethodOptions = group(MethodOptions, *_OFFERED)
    family: str = "llama"
    """The toy target's model_type, such as qwen3_5_text for recurrent layers or gpt_oss for windows and experts."""


def main(arguments: Sequence[str]) -> int:
    command, passed = parse(Audit, "audit", arguments), True
    method, coupled = command.method, bool(command.method.coupled)
    named = {"architecture": method.drafter_options.get("arch"), "growth": method.growth}
    extras = "".join(f", {kind} {name}" for kind, name in named.items() if name) + ", coupled" * coupled
    for drafter in [method.drafter] if method.drafter else ["model", "ngram"]:
        for verifier in [method.verifier] if method.verifier else ["match"] if coupled else ["match", "rejection"]:
            report = audit(**to_flat(changed(command, drafter=drafter, verifier=verifier, coupled=coupled)))
            print(printable(f"drafter {drafter}, verifier {verifier}{extras}\n{report}\n"), flush=True)
            passed &= report.passed
    return int(not passed)
