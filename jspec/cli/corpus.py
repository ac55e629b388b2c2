from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.option_groups import group
from jspec.devices.kernels import platform_line, resolve_kernel
from jspec.workflows.corpus_options import CorpusOptions
from jspec.workflows.options import TargetOptions


@dataclass(frozen=True, kw_only=True)
class Corpus(CorpusOptions):
    """Make training text, from your data or by having the target write it. The same command resumes."""

    model: TargetOptions = group(TargetOptions)
    out: Path
    """The corpus's folder."""
    generation_config: bool = False
    """Sample as the target's generation_config.json says. Options that are given still win."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Corpus, "corpus", arguments)
    options.method.check()
    target = options.model.load_target(layers=False)
    if options.server.endpoint is None:
        say(platform_line(target, resolve_kernel(options.method.kernel, target)))
    corpus = options.build(target, options.out)
    print(f"{options.out}: {corpus.tokens} supervised tokens in {len(corpus.samples)} samples")
