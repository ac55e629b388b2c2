from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.console import say
from jspec.engine.methods import platform_line
from jspec.models.corpus import Corpus
from jspec.models.loading import DEFAULT_TARGET, DTypeName, load_target
from jspec.training.config import TrainConfig
from jspec.training.train import train
from jspec.workflows.options import part


@dataclass(frozen=True, kw_only=True)
class Train(TrainConfig):
    """Train a draft head. The same command resumes."""

    corpus: Path
    """A folder from `jspec corpus`."""
    out: Path
    """The folder for the head, its metrics and its checkpoints."""
    target: str = DEFAULT_TARGET
    """A folder, a Hugging Face name, or name@revision."""
    dtype: DTypeName = "auto"
    """Of the computation. The weights being trained are always float32."""


def main(arguments: Sequence[str]) -> None:
    options = parse(Train, "train", arguments)
    corpus = Corpus.load(options.corpus)
    target = load_target(options.target, dtype=options.dtype)
    say(platform_line(target.dtype, "xla"))
    train(target, corpus, part(options, TrainConfig), out=options.out)
    print(f"The head is in {options.out}. Use it with: --drafter eagle --draft {options.out}")
