from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from jspec.cli.parsing import given_flags, parse
from jspec.common.console import say
from jspec.common.errors import JspecError
from jspec.common.option_groups import group
from jspec.data.corpus import Corpus
from jspec.devices.kernels import platform_line
from jspec.heads.own_target import loading_target_of
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.model import Model
from jspec.models.origin import Origin, pinned_name
from jspec.training.config import TrainConfig
from jspec.training.hosts import Hosts
from jspec.training.log import check_loggers
from jspec.training.train import train
from jspec.workflows.options import TargetOptions

Config = TypeVar("Config", bound=TrainConfig)


@dataclass(frozen=True)
class OwnTarget(TargetOptions):
    target: str | None = None  # type: ignore[assignment]
    """A folder, a Hugging Face name, or name@revision. The default is the one that the corpus was made with, or else
    the head to start from."""

    def load_for(self, init: str | None, corpus: dict[str, Any] | None = None) -> Model:
        """`corpus` is the identity of a corpus's target."""
        if self.target is None and corpus and corpus["name"] != Origin.name:
            name = pinned_name(corpus["name"], corpus["revision"])
            chat: dict[str, Any] = {
                key: corpus.get(key) for key in ("system", "thinking") if getattr(self, key) is None
            }
            try:
                return replace(self, target=name, **chat).load_target()
            except JspecError as error:  # The user never typed this name.
                raise JspecError(f"The corpus was made with {name}. {error} If it has moved, give --target.") from None
        if init not in (None, "shipped"):
            with loading_target_of(str(init), self.target, DEFAULT_TARGET) as name:
                return replace(self, target=name).load_target()
        if self.target is None and init is None:
            say(f"Nothing names the target, so it is {DEFAULT_TARGET}. For another, give --target.")
        return replace(self, target=self.target or DEFAULT_TARGET).load_target()


@dataclass(frozen=True, kw_only=True)
class Train:
    """Train a draft head. The same command resumes, and one with more steps extends the run."""

    model: OwnTarget = group(OwnTarget)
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


def as_typed(config: Config, arguments: Sequence[str]) -> Config:
    """Parsing gives a value to every option of the architecture. Only those that were typed win over a recipe."""
    typed = {flag.split(".")[1] for flag in given_flags(arguments) if flag.startswith("arch.")}
    own = {name: value for name, value in config.arch_options.items() if {name, f"no_{name}"} & typed}
    return replace(config, arch_options=own)


def main(arguments: Sequence[str]) -> None:
    options = parse(Train, "train", arguments)
    config = as_typed(options.config, arguments)
    options.hosts.connect()
    check_loggers(config)
    corpora = [Corpus.load(folder) for folder in options.corpus]
    corpus = corpora[0] if len(corpora) == 1 and not options.weights else Corpus.mix(corpora, options.weights)
    target = options.model.load_for(config.init, corpus.target)
    say(platform_line(target, config.kernel_for(target)))
    train(target, corpus, config, out=options.out, profile=options.profile)
    own = f" --drafter.arch {config.arch}" if ":" in config.arch else ""
    print(f"The head is in {options.out}. Use it with: --drafter head --draft {options.out}{own}")
