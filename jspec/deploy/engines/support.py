"""The terms in which an engine's file says what it can read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from jspec.deploy.engines.advice import advice_on
from jspec.heads.eagle import default_taps
from jspec.heads.formats.features import features_of
from jspec.heads.formats.reading import HeadFiles
from jspec.heads.head import Head
from jspec.models.outline import Outline


@dataclass(frozen=True)
class TapRule:
    """The taps that an engine can collect. It collects each once, in rising order."""

    first: int = 1
    after_last_layer: bool = False  # Whether tap L is among them.
    counts: range = range(1, 1000)
    not_from: str = ""  # The model types of targets whose layers it cannot tap, separated by spaces.

    def problems(self, taps: list[int], target: Outline, model_type: str) -> Iterator[str]:
        if model_type in self.not_from.split():
            yield f"It cannot tap the layers of a {model_type} model. Use another engine."
        allowed = range(self.first, len(target.layers) + self.after_last_layer)
        nearest = sorted({min(max(tap, allowed[0]), allowed[-1]) for tap in taps})
        if nearest != taps or len(taps) not in self.counts:
            least = self.counts[0]
            count = f"exactly {least}" if len(self.counts) == 1 else f"{least} or more"
            advised = nearest if len(nearest) in self.counts else default_taps(len(target.layers))
            yield (
                f"It reads {count} taps, in rising order from {allowed[0]} to {allowed[-1]}, and the head has {taps}. "
                f"Train with --arch.taps {' '.join(map(str, advised))}."
            )


@dataclass(frozen=True)
class Support:
    """One way for an engine to run one kind of head."""

    kind: str  # As --arch names it.
    method: str  # The engine's own name for that.
    format: str  # What export writes.
    features: str = ""  # The `features_of` a head that it reads, separated by commas. Any other is refused.
    taps: TapRule | None = None  # None for a head that reads only the last hidden state.
    convention: str | None = None  # How it wires an MTP layer.
    trees: bool = False  # Otherwise it drafts chains.
    config: Mapping[str, Any] = field(default_factory=dict)  # What it needs in config.json besides the format's keys.
    target_tables: tuple[str, ...] = ()  # The target's tensors that it needs beside the head's, by their usual names.

    def problems(self, head: Any, target: Outline, model_type: str, unread: tuple[str, ...] = ()) -> list[str]:
        """Each with its way out. The features in `unread` are passed over."""
        if self.kind == "mtp":
            if target.mtp and target.mtp.servers_differ and head.config.convention != self.convention:
                return [f"It wires this model's MTP layer otherwise. Train with --arch.convention {self.convention}."]
            return []
        found = list(self.taps.problems(list(head.taps), target, model_type)) if self.taps else []
        known = {*self.features.split(", "), *unread, "RoPE scaling", "two norms before fc"}
        if self.kind != "eagle1":  # Its format has no head size.
            known.add("head size")
        for feature in (feature for feature in features_of(head) if feature not in known):
            found.append(f"It cannot read this head's {feature}. {advice_on(feature, target.vocab_size)}")
        return found


def other_architecture(files: HeadFiles, *names: str) -> Iterator[str]:
    if not {*names} & {*(files.config.get("architectures") or ())}:
        yield f"It loads only the architecture {' or '.join(names)}."


def differing_taps(head: Head, theirs: Any) -> Iterator[str]:
    if list(theirs) != list(head.taps):
        yield f"It reads the taps {list(theirs)}, and jspec {list(head.taps)}."


def differing_masks(head: Any, causal: bool | None) -> Iterator[str]:
    """`causal` is what an engine finds in a block head's files. With None, it makes the sliding layers causal."""
    for layer, window in enumerate(head.windows or [0]):
        if (theirs := bool(window if causal is None else causal)) != head.is_causal(layer):
            yield f"It takes causal as {theirs} in layer {layer}, and jspec as {not theirs}."
            return


def outside_dflash_config(files: HeadFiles, head: Any, *keys: str) -> Iterator[str]:
    """For an engine that looks for these `keys` only there."""
    section = files.config.get("dflash_config") or {}
    if missed := [key for key in keys if getattr(head.config, key, None) and key not in section]:
        yield f"It reads {', '.join(missed)} only in dflash_config."


def differing_options(head: Any, **theirs: Any) -> Iterator[str]:
    """`theirs` are the values that an engine finds in the files, for some of the head's yes-or-no options."""
    for name, value in theirs.items():
        if bool(value) != getattr(head.config, name):
            yield f"It takes {name} as {bool(value)}, and jspec as {not value}."
