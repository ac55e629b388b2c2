"""The head that a run starts from: a new one, or a trained one in a warm start."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.common.half_width import stored
from jspec.common.pytrees import Notes
from jspec.core import plugins
from jspec.data.corpus import Corpus
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.eagle import Eagle3
from jspec.heads.files import load_head
from jspec.heads.head import Borrowed, Head
from jspec.heads.shipped import heads_for
from jspec.heads.wiring import read_code_from_tap
from jspec.models.layers import Embedding
from jspec.models.outline import Outline
from jspec.models.parts import separate_mlps
from jspec.models.weights import weights_digest
from jspec.training.config import TrainConfig
from jspec.training.packing import Packing, Rows, rows_for_step
from jspec.training.step import trainable, with_params

_TOKENS_PER_CHANNEL = 12  # For fitting the wired start to its first tap.


def _architecture(config: TrainConfig) -> plugins.Factory:
    return plugins.find("architecture", config.arch, ARCHITECTURES)


def arch_config(config: TrainConfig) -> Any:
    """All the options of the architecture."""
    return _architecture(config).config(config.arch_options)


def new_head(target: Outline, corpus: Corpus, config: TrainConfig) -> Head:
    vocabulary = corpus.draft_vocabulary(config.draft_vocab or 0, target.vocab_size)
    head = _architecture(config)(config.arch_options, target=target, vocabulary=vocabulary, rngs=nnx.Rngs(config.seed))
    require(isinstance(head, Head), f"The architecture {config.arch} must build a jspec.Head.")
    head.check_fits(target)
    head.notes = nnx.static(Notes(arch=config.arch, options=dataclasses.asdict(arch_config(config))))
    if head.take_weights_from(target):
        say(f"Fine-tuning the weights that {target.origin.name} has for this head.")
        head.notes["trained"] = True
    return separate_mlps(head)


def head_to_start_from(config: TrainConfig, target: Outline, begun_from: Collection[str] = ()) -> Head:
    """'shipped' is the newest that ships, unless a stored run began from another: `begun_from` has their hashes."""
    names = list(heads_for(target).values()) if config.init == "shipped" else [config.init]
    require(names, f"No head ships for {target.origin.name}. Give init a head's folder or name.")
    load = functools.partial(load_head, target=target, arch=None if config.arch in ARCHITECTURES else config.arch)
    for name in names[1:] if begun_from else ():
        if weights_digest(copy_to_train(earlier := load(str(name)), target, config)) in begun_from:
            return earlier
    return load(str(names[0]))


def copy_to_train(init: Head, target: Outline, config: TrainConfig) -> Head:
    """A copy of `init`, if `config` asks for nothing that it is not."""
    own = getattr(init, "config", None)
    asked = arch_config(config) if config.arch_options else None
    changed = [name for name in config.arch_options if getattr(asked, name) not in (None, getattr(own, name, None))]
    require(not changed, f"A warm start keeps the head's own options, so {', '.join(changed)} cannot be set.")
    if config.arch != TrainConfig.arch and type(init) is not ARCHITECTURES.get(config.arch, type(init)):
        warn("arch has no effect, since a warm start keeps the head's own architecture.")
    init.check_fits(target)
    head = with_params(init, trainable(init))
    head.notes = nnx.static(Notes(init.notes, trained=True))
    return separate_mlps(head)


def borrow_from(target: Outline, head: Head, stored_rows_too: bool) -> None:
    """Have `head` use the embedding and the output rows of `target`, where it used those of an earlier target.

    A stored head holds a copy of the rows that it borrowed. Beside another target, they are loaded as its own.
    """
    if isinstance(head.embed_tokens.weight, Borrowed):
        head.embed_tokens = Embedding(Borrowed(stored(target.embed_tokens.weight)))
    if head.trains_on == "target_keys":
        head.take_weights_from(target)
    made_for = head.notes.get("target", {}).get("weights")
    if isinstance(head.lm_head.weight, Borrowed) or (
        stored_rows_too
        and not getattr(getattr(head, "config", None), "own_lm_head", True)
        and made_for not in (None, target.weights_digest())
    ):
        head.lm_head = Embedding(Borrowed(head.rows_of(target)))


def show_features(head: Head, packing: Packing, taps_in: Callable[[Rows], np.ndarray], seed: int) -> None:
    """Adapt the first weights to real features. `taps_in` gives those of one row, as [T, F]."""
    row = packing.rows([0])
    head.calibrate(taps_in(row)[row.samples[0] >= 0])
    if not isinstance(head, Eagle3) or not head.config.wired or head.taps[0] == 0 or head.notes.get("trained"):
        return
    size, taps, embeddings = head.target_sizes[0], [], []
    count = min(len(packing), -(-_TOKENS_PER_CHANNEL * size // packing.length))
    for index in rows_for_step(0, count, len(packing), seed):  # Training begins with these, so a cache needs no others.
        row = packing.rows([index])
        # A sample's first state is far larger than any other, and a source has none for its last token.
        is_usual = np.asarray((row.positions[0] > 0) & (np.roll(row.positions[0], -1) > 0))
        taps.append(np.asarray(head.scaled(jnp.asarray(taps_in(row))), np.float32)[is_usual, :size])
        embeddings.append(np.asarray(head.embed_tokens(row.tokens[0]), np.float32)[is_usual])
    fc, attention = np.asarray(head.fc.weight[...]), head.midlayer.self_attn
    head.fc.weight[...] = jnp.asarray(read_code_from_tap(fc, attention, np.vstack(taps), np.vstack(embeddings)))
