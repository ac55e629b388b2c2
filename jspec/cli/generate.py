from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import tyro

from jspec.build import find_drafter
from jspec.cli.parsing import parse
from jspec.common.console import printable, say, warn
from jspec.common.option_groups import changed
from jspec.common.profiling import profiled
from jspec.core.protocols import verifier_flag
from jspec.data.prompt import Prompt
from jspec.engine.engine import Engine
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.idle_options import warn_of_idle_options
from jspec.heads.drafting import HEAD_DRAFTERS
from jspec.heads.files import predicted_tokens_of
from jspec.workflows.options import DecodingOptions

# At or near the fastest for both targets in experiments/cpu_trees.py. No other platform has been measured.
CPU_TREE = {"depth": 7, "width": 4, "nodes": 8}
CPU_MIN_CONFIDENCE = 0.3


@dataclass(frozen=True, kw_only=True)
class Generate(DecodingOptions):
    """Answer one prompt. On a CPU, with no --depth, --width or --nodes, the tree is a small one that is fast there."""

    prompt: tyro.conf.Positional[str]
    """The user's message."""
    profile: Path | None = None
    """Write a trace of the answer for JAX's profiler to this folder."""

    shipped_drafter = "eagle+ngram"

    def for_this_platform(self) -> "Generate":
        method = self.method
        has_tree = (method.depth, method.width, method.nodes) != (None, None, None)
        if has_tree or method.growth_options.get("paths") or method.drafter == "none" or jax.default_backend() != "cpu":
            return self
        options = method.drafter_options
        takes_it = "min_confidence" in find_drafter(method.drafter).option_names and not options.get("arch")
        if takes_it and options.get("min_confidence") is None:
            options = options | {"min_confidence": CPU_MIN_CONFIDENCE}
        return changed(self, drafter_options=options, **CPU_TREE | {"depth": min(CPU_TREE["depth"], self._reach())})

    def _reach(self) -> int:
        """How deep the head can draft, from its config alone."""
        runs_a_head = {*self.method.drafter.split("+")} & HEAD_DRAFTERS.keys() - {"mtp"}
        return (runs_a_head and self.method.draft and predicted_tokens_of(self.method.draft)) or CPU_TREE["depth"]


def main(arguments: Sequence[str]) -> None:
    options = parse(Generate, "generate", arguments).for_this_platform()
    decoder, settings = options.load(), options.settings
    prompts = [Prompt(0, (options.prompt,))]
    max_length = check_prompts(decoder.target, prompts, settings, options.engine.max_length)
    warn_of_idle_options(decoder, settings, options.engine, prompts)
    engine = Engine(decoder, replace(options.engine, max_length=max_length))
    if options.profile:
        engine.warm_up()
    request = engine.submit(options.prompt, settings)
    if request.truncated:
        warn(f"The prompt was too long for the limit of {max_length}, and lost {request.truncated} tokens.")
    with profiled(options.profile):
        for piece in engine.stream(request):
            print(printable(piece), end="", flush=True)
        print()
    if settings.logprobs:
        print(" ".join(f"{logprob:.4f}" for logprob in request.logprobs))
    stats, summary = request.stats(), f"{len(request.token_ids)} tokens, ended by {request.finish_reason}"
    if request.rounds:
        rate = sum(request.rounds) / engine.stats.decode_seconds
        summary += f", {rate:.1f} tokens/s, acceptance length {stats.acceptance_length:.2f}"
    say(summary + ("" if verifier_flag(decoder.verifier, "lossless") else " (lossy verifier)"))
