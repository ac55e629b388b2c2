from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jspec.cli.parsing import parse
from jspec.common.console import say
from jspec.common.errors import JspecError
from jspec.common.options import group
from jspec.data.corpus import Corpus
from jspec.devices.kernels import platform_line
from jspec.heads.files.own_target import loading_target_of
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.origin import Origin, pinned_name
from jspec.models.outline import Outline
from jspec.training.config import TrainConfig
from jspec.training.hosts import Hosts
from jspec.training.log import check_loggers
from jspec.training.train import train
from jspec.workflows.options import TargetOptions


@dataclass(frozen=True, kw_only=True)
class Train:
    """Train a draft head. The same command resumes, and one with more steps extends the run.

    The default target is the one that the corpus was made with, or else that of the head to start from.
    """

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


def load_target_for(model: TargetOptions, init: str | None, corpus: dict[str, Any] | None = None) -> Outline:
    """The target that `model` names, or else that of the `corpus`, given by its identity, or of the head `init`."""
    if model.target is None and corpus and corpus["name"] != Origin.name:
        name = pinned_name(corpus["name"], corpus["revision"])
        chat: dict[str, Any] = {key: corpus.get(key) for key in ("system", "thinking") if getattr(model, key) is None}
        try:
            return replace(model, target=name, **chat).load_target(layers=False)
        except JspecError as error:  # The user never typed this name.
            raise JspecError(f"The corpus was made with {name}. {error} If it has moved, give --target.") from None
    if init not in (None, "shipped"):
        with loading_target_of(str(init), model.target, DEFAULT_TARGET) as name:
            return replace(model, target=name).load_target(layers=False)
    if model.target is None and init is None:
        say(f"Nothing names the target, so it is {DEFAULT_TARGET}. For another, give --target.")
    return model.load_target(layers=False)


def main(arguments: Sequence[str]) -> None:
    command = parse(Train, "train", arguments)
    config = command.config
    command.hosts.connect()
    check_loggers(config)
    corpora = [Corpus.load(folder) for folder in command.corpus]
    corpus = corpora[0] if len(corpora) == 1 and not command.weights else Corpus.mix(corpora, command.weights)
    target = load_target_for(command.model, config.init, corpus.target)
    say(platform_line(target, config.kernel_for(target)))
    train(target, corpus, config, out=command.out, profile=command.profile)
    own = f" --drafter.arch {config.arch}" if ":" in config.arch else ""
    print(f"The head is in {command.out}. Use it with: --drafter head --draft {command.out}{own}")
