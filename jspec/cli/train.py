from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jspec.cli.parsing import given_flags, parse
from jspec.common.console import say
from jspec.common.option_groups import group
from jspec.data.corpus import Corpus
from jspec.devices.kernels import platform_line
from jspec.training.config import TrainConfig
from jspec.training.hosts import Hosts
from jspec.training.recipes import refuse_overridden
from jspec.training.train import train
from jspec.workflows.options import TargetOptions


@dataclass(frozen=True, kw_only=True)
class Train:
    """Train a draft head. The same command resumes."""

    model: TargetOptions = group(TargetOptions)
    config: TrainConfig = group(TrainConfig)
    corpus: tuple[Path, ...]
    """A folder from `jspec corpus`, or several to mix."""
    weights: tuple[float, ...] | None = None
    """Each corpus's share of the supervised tokens. The default takes every sample once."""
    out: Path
    """The folder for the head, its metrics and its checkpoints."""
    hosts: Hosts = field(default_factory=Hosts)
    profile: Path | None = None
    """Write a trace of one step for JAX's profiler to this folder."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Train, "train", arguments)
    refuse_overridden(options.config, {flag.removeprefix("arch.no_") for flag in given_flags(arguments)})
    options.hosts.connect()
    corpora = [Corpus.load(folder) for folder in options.corpus]
    corpus = corpora[0] if len(corpora) == 1 and not options.weights else Corpus.mix(corpora, options.weights)
    target = options.model.load_target()
    say(platform_line(target, options.config.kernel_for(target)))
    train(target, corpus, options.config, out=options.out, profile=options.profile)
    own = f" --drafter.arch {options.config.arch}" if ":" in options.config.arch else ""
    print(f"The head is in {options.out}. Use it with: --drafter head --draft {options.out}{own}")
