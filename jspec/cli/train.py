from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.console import say
from jspec.engine.kernels import platform_line
from jspec.models.corpus import Corpus
from jspec.training.config import TrainConfig
from jspec.training.hosts import Hosts
from jspec.training.train import train
from jspec.workflows.options import ModelOptions, part


@dataclass(frozen=True, kw_only=True)
class Train(TrainConfig, ModelOptions):
    """Train a draft head. The same command resumes."""

    corpus: Path
    """A folder from `jspec corpus`."""
    out: Path
    """The folder for the head, its metrics and its checkpoints."""
    hosts: Hosts = field(default_factory=Hosts)
    profile: Path | None = None
    """Write a trace of one step for JAX's profiler to this folder."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Train, "train", arguments)
    options.hosts.connect()
    corpus = Corpus.load(options.corpus)
    target = options.load_target()
    say(platform_line(target, options.kernel_for(target)))
    train(target, corpus, part(options, TrainConfig), out=options.out, profile=options.profile)
    print(f"The head is in {options.out}. Use it with: --drafter eagle --draft {options.out}")
