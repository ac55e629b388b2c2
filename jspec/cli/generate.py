import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

from jspec.cli.parsing import parse
from jspec.common.console import printable, say, warn
from jspec.common.profiling import profiled
from jspec.core.protocols import claims_lossless
from jspec.data.prompt import Prompt
from jspec.engine.engine import Engine
from jspec.engine.kept import keeping_programs
from jspec.engine.reply_parts import Part, reply_parts
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.idle_options import warn_of_idle_options
from jspec.identity import for_settings
from jspec.workflows.options import Decoding

_VERIFIER_NOTES = {True: "", False: " (lossy verifier)", None: " (verifier not declared lossless)"}


@dataclass(frozen=True, kw_only=True)
class Generate(Decoding):
    """Reply to one prompt. On a CPU, with no --depth, --width or --nodes, the tree is a small one that is fast there.

    Any reasoning goes to standard error.
    """

    prompt: tyro.conf.Positional[str]
    """The user's message."""
    profile: Path | None = None
    """Write a trace of the reply for JAX's profiler to this folder."""

    shipped_drafter = "eagle+ngram"


@keeping_programs()
def main(arguments: Sequence[str]) -> None:
    command = parse(Generate, "generate", arguments)
    command = replace(command, method=command.method.fastest_here())
    settings = command.settings
    decoder = for_settings(command.load(), settings)
    prompts = [Prompt(0, (command.prompt,))]
    max_length = check_prompts(decoder.target, prompts, settings, command.engine.max_length)
    warn_of_idle_options(decoder, settings, command.engine, prompts)
    engine = Engine(decoder, replace(command.engine, max_length=max_length))
    if command.profile:
        engine.warm_up()
    request = engine.submit(command.prompt, settings)
    if request.truncated:
        warn(f"The prompt was too long for the limit of {max_length}, and lost {request.truncated} tokens.")
    with profiled(command.profile):
        _show(reply_parts(decoder.target.origin.require_tokenizer("text"), request, engine.stream(request)))
    if settings.logprobs:
        print(" ".join(f"{logprob:.4f}" for logprob in request.logprobs))
    stats, summary = request.stats(), f"{len(request.token_ids)} tokens, ended by {request.finish_reason}"
    if request.rounds:
        rate = sum(request.rounds) / engine.stats.decode_seconds
        summary += f", {rate:.1f} tokens/s, acceptance length {stats.acceptance_length:.2f}"
    say(summary + _VERIFIER_NOTES[claims_lossless(decoder.verifier)])


def _show(pieces: Iterable[tuple[Part, str]]) -> None:
    """Only the answer is a result, so reasoning goes to standard error."""
    parts = []
    for part, own in itertools.groupby(pieces, key=lambda piece: piece[0]):
        parts.append(part)
        file = sys.stdout if part == "answer" else sys.stderr
        print("Reasoning: " if part == "reasoning" else "", end="", file=file)
        for _, text in own:
            print(printable(text), end="", file=file, flush=True)
        print(file=file)
    if "answer" not in parts:
        print()
    if parts == ["reasoning"]:
        warn("The reply ended while the model was still reasoning. If it ended by length, raise --max-new-tokens.")
