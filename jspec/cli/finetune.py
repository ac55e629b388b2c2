from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jax

from jspec.cli.parsing import parse
from jspec.cli.train import OwnTarget, as_typed
from jspec.common.console import say
from jspec.common.option_groups import group
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.data.tally import BadRows
from jspec.devices.kernels import platform_line
from jspec.heads.mtp import MtpConfig, load_own_mtp
from jspec.training.config import TrainConfig
from jspec.training.features import delete_features
from jspec.training.first_head import head_to_start_from
from jspec.training.log import check_loggers
from jspec.training.train import train
from jspec.training.validation import BEST_FOLDER

_EPOCHS, _FEATURES = 2, "finetune-features"


@dataclass(frozen=True)
class _Training(TrainConfig):
    init: str | None = "shipped"
    """The head to start from: a folder, a Hugging Face name, or 'shipped' for the one that ships. With --arch mtp,
    the default is the target's own layer."""
    epochs: float | None = None
    """Passes over the corpus. The default is 2, unless steps is set."""
    optimizer: Literal["adamw", "muon"] | None = "muon"
    """The optimiser."""
    validation_samples: int = 32
    """Hold out this many samples, and measure acceptance on them with the real decoder."""
    validate_every: int = 25
    """Steps between measurements of held-out acceptance."""


@dataclass(frozen=True, kw_only=True)
class Finetune:
    """Have the target answer your prompts, and train a head further on that. The same command resumes."""

    prompts: str
    """Prompts from your domain: a file, a folder, a pattern or an hf://datasets/ path."""
    out: Path
    """The folder for the corpus and the head."""
    tokens: int | None = None
    """Stop answering at this many tokens. The default answers every prompt once."""
    max_new_tokens: int | None = CorpusConfig.max_new_tokens
    """The longest reply. The default follows the target."""
    max_length: int | None = CorpusConfig.max_length
    """The longest sample. The default follows the target."""
    keep_replies: bool = False
    """Use the rows' own answers. The target's answers teach a head more."""
    column: str | None = None
    """Where a row's prompt or conversation is, if the usual names do not say."""
    bad_rows: BadRows = "refuse"
    """skip leaves out the rows that cannot be used, and counts them by cause."""
    model: OwnTarget = group(OwnTarget)
    config: _Training = group(_Training)


def main(arguments: Sequence[str]) -> None:
    options = parse(Finetune, "finetune", arguments)
    config = as_typed(options.config, arguments)
    check_loggers(config)
    target = options.model.load_for(config.init)
    if config.epochs is None and config.steps is None:
        config = replace(config, epochs=_EPOCHS)
    say(platform_line(target, config.kernel_for(target)))
    # A head that does not fit is refused before the corpus is written.
    if config.arch == "mtp" and config.init in (None, _Training.init):
        config, taps = replace(config, init=None), load_own_mtp(MtpConfig(**config.arch_options), target).taps
    else:
        taps = head_to_start_from(config, target).taps
    writing = CorpusConfig(
        options.max_new_tokens, options.max_length, keep_replies=options.keep_replies, seed=config.seed
    )
    # On a CPU, features that are stored as the text is written spare training a second pass of the target.
    is_done = (options.out / "head" / "config.json").exists()
    stores = jax.default_backend() == "cpu" and config.features != "compute" and not (options.keep_replies or is_done)
    features = (config.feature_folder or str(options.out / _FEATURES)) if stores else None
    corpus = build_corpus(
        target, options.tokens, options.prompts, writing, out=options.out / "corpus", kernel=config.kernel,
        column=options.column, bad_rows=options.bad_rows, feature_folder=features,
        feature_taps=taps if stores else None,
    )  # fmt: skip
    train(target, corpus, replace(config, feature_folder=features or config.feature_folder), out=options.out / "head")
    if config.feature_folder is None:
        delete_features(options.out / _FEATURES)
    best = options.out / "head" / BEST_FOLDER
    print(f"Use the head with: --drafter head --draft {best if best.exists() else best.parent}")
