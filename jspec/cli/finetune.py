from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jspec.cli.parsing import parse
from jspec.cli.train import load_target_for
from jspec.common.console import say
from jspec.common.options import Location, group
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.devices.kernels import platform_line
from jspec.heads.mtp import MtpConfig, load_own_mtp
from jspec.training.config import TrainConfig, with_defaults
from jspec.training.first_head import head_to_start_from
from jspec.training.log import check_loggers
from jspec.training.train import train
from jspec.training.validation import BEST_FOLDER
from jspec.workflows.options import PromptFile, TargetOptions


@dataclass(frozen=True, kw_only=True)
class Finetune:
    """Have the target reply to your prompts, and train a head further on that. The same command resumes.

    It trains for 2 epochs unless you give steps or epochs. With --arch mtp, it starts from the target's own layer.
    The default target is that of the head to start from.
    """

    prompts: Location
    """Prompts from your domain: a file, a folder, a pattern or an hf://datasets/ path."""
    out: Path
    """The folder for the corpus and the head."""
    tokens: int | None = None
    """Stop replying at this many tokens. The default replies to every prompt once."""
    file: PromptFile = group(PromptFile, "column", "bad_rows")
    writing: CorpusConfig = group(CorpusConfig, "max_new_tokens", "max_length", "keep_replies")
    model: TargetOptions = group(TargetOptions)
    config: TrainConfig = group(TrainConfig, init="shipped", optimizer="muon", validation_samples=32, validate_every=25)


def main(arguments: Sequence[str]) -> None:
    command = parse(Finetune, "finetune", arguments)
    config = with_defaults(command.config, {"epochs": 2})
    check_loggers(config)
    target = load_target_for(command.model, config.init)
    say(platform_line(target, config.kernel_for(target)))
    # A head that does not fit is refused before the corpus is written.
    if config.arch == "mtp" and config.init in (None, "shipped"):
        config = replace(config, init=None)
        load_own_mtp(MtpConfig(**config.arch_options), target)
    else:
        head_to_start_from(config, target)
    corpus = build_corpus(
        target, command.tokens, command.prompts, replace(command.writing, seed=config.seed), out=command.out / "corpus",
        kernel=config.kernel, column=command.file.column, bad_rows=command.file.bad_rows,
    )  # fmt: skip
    train(target, corpus, config, out=command.out / "head")
    best = command.out / "head" / BEST_FOLDER
    print(f"Use the head with: --drafter head --draft {best if best.exists() else best.parent}")
