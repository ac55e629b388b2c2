from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import tyro

from jspec.cli.parsing import parse
from jspec.console import printable, say
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.methods import find_drafter, model_of
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.idle_options import warn_of_idle_options
from jspec.evaluation.prompts import load_prompts
from jspec.profiling import profiled
from jspec.protocols import trait
from jspec.settings import Settings
from jspec.workflows.options import DecodingOptions, part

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
        has_tree = (self.depth, self.width, self.nodes) != (None, None, None)
        if has_tree or self.drafter == "none" or jax.default_backend() != "cpu":
            return self
        options = self.drafter_options
        if "min_confidence" in find_drafter(self.drafter).option_names and options.get("min_confidence") is None:
            options = options | {"min_confidence": CPU_MIN_CONFIDENCE}
        return replace(self, drafter_options=options, **CPU_TREE)  # type: ignore[arg-type]


def main(arguments: Sequence[str]) -> None:
    options = parse(Generate, "generate", arguments).for_this_platform()
    decoder, settings = options.load(), part(options, Settings)
    prompts = load_prompts([options.prompt])
    max_length = check_prompts(model_of(decoder), prompts, settings, options.max_length)
    warn_of_idle_options(decoder, settings, part(options, EngineConfig), prompts)
    engine = Engine(decoder, replace(part(options, EngineConfig), max_length=max_length))
    if options.profile:
        engine.warm_up()
    request = engine.submit(options.prompt, settings)
    with profiled(options.profile):
        for piece in engine.stream(request):
            print(printable(piece), end="", flush=True)
        print()
    if options.logprobs:
        print(" ".join(f"{logprob:.4f}" for logprob in request.logprobs))
    stats, summary = request.stats(), f"{len(request.token_ids)} tokens, ended by {request.finish_reason}"
    if request.rounds:
        rate = sum(request.rounds) / engine.stats.decode_seconds
        summary += f", {rate:.1f} tokens/s, acceptance length {stats.acceptance_length:.2f}"
    say(summary + ("" if trait(decoder.verifier, "lossless") else " (lossy verifier)"))
