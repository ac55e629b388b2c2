from collections.abc import Sequence
from dataclasses import dataclass, replace

import tyro

from jspec.cli.parsing import parse
from jspec.console import printable, say
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.methods import model_of
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.prompts import load_prompts
from jspec.protocols import trait
from jspec.settings import Settings
from jspec.workflows.options import DecodingOptions, part


@dataclass(frozen=True, kw_only=True)
class Generate(DecodingOptions):
    """Answer one prompt."""

    prompt: tyro.conf.Positional[str]
    """The user's message."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Generate, "generate", arguments)
    decoder, settings = options.load(), part(options, Settings)
    max_length = check_prompts(model_of(decoder), load_prompts([options.prompt]), settings, options.max_length)
    engine = Engine(decoder, replace(part(options, EngineConfig), max_length=max_length))
    engine.warm_up()
    request = engine.submit(options.prompt, settings)
    for piece in engine.stream(request):
        print(printable(piece), end="", flush=True)
    print()
    if options.logprobs:
        print(" ".join(f"{logprob:.4f}" for logprob in request.logprobs))
    stats, summary = request.stats(), f"{len(request.token_ids)} tokens, ended by {request.finish_reason}"
    if stats.seconds_per_token:
        summary += f", {1 / stats.seconds_per_token:.1f} tokens/s, acceptance length {stats.acceptance_length:.2f}"
    say(summary + ("" if trait(decoder.verifier, "lossless") else " (lossy verifier)"))
