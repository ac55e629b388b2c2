import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.options import group
from jspec.devices.kernels import platform_line, resolve_kernel
from jspec.devices.startup import own_gpus
from jspec.workflows.corpus_options import CorpusOptions
from jspec.workflows.options import TargetOptions


@dataclass(frozen=True, kw_only=True)
class Corpus(CorpusOptions):
    """Make training text, from your data or by having the target write it. The same command resumes.

    With no --prompts, the target writes the user's turns too. It uses a drafter only if one is named.
    """

    model: TargetOptions = group(TargetOptions)
    out: Path
    """The corpus's folder."""
    generation_config: bool = False
    """Sample as the target's generation_config.json says. Options that are given still win."""


def main(arguments: Sequence[str]) -> None:
    command = parse(Corpus, "corpus", arguments)
    is_local, is_part = command.server is None, command.shard.rpartition("/")[2].strip() != "1"
    if not is_local:  # The server may be on this very card.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    devices = command.model.data_parallel * command.model.tensor_parallel
    with own_gpus(devices) if is_local and is_part else contextlib.nullcontext():
        target = command.model.load_target(layers=False)
        if is_local:
            say(platform_line(target, resolve_kernel(command.method.kernel, target)))
        corpus = command.build(target, command.out)
    print(f"{command.out}: {corpus.tokens} supervised tokens in {len(corpus)} samples")
