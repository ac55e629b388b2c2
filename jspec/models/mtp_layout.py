"""Where a family's checkpoints keep their multi-token-prediction (MTP) layer, and how it is wired."""

from dataclasses import dataclass
from typing import Literal

Convention = Literal["sglang", "vllm"]
PARTS = ("embedding_norm", "hidden_norm", "fc", "norm", "layer")  # The attributes of `heads.mtp.Mtp`.


@dataclass(frozen=True)
class MtpLayout:
    count_key: str  # In the config.
    everything: str  # A pattern for the start of the names of all such layers' tensors.
    prefix: str  # That of the first layer, which is the one that is used.
    names: tuple[str, ...]  # After the prefix, for each of `PARTS`.
    layer_names: tuple[tuple[str, str], ...] = ()  # Inside the layer, theirs and ours where they differ.
    copies: tuple[str, ...] = ()  # Stored copies of the embedding and the output rows, which no server reads.
    hidden_first: bool = False  # Whether the hidden state comes before the embedding in `fc`'s input.
    before_norm: tuple[Convention, ...] = ()  # The servers that take the target's state before its final norm.
    zero_first: tuple[Convention, ...] = ()  # Those that put 0 in place of the embedding at position 0.
    unused: tuple[str, ...] = ()  # Parts of the names of tensors that jspec does not run. An export copies them.

    @property
    def servers_differ(self) -> bool:
        return 1 in (len(self.before_norm), len(self.zero_first))

    def is_unused(self, stored: str) -> bool:
        return any(part in stored for part in self.unused)

    def own_name(self, stored: str) -> str | None:
        """A checkpoint's tensor as an attribute path of the head. None if it is not one of the head's."""
        name = stored.removeprefix(self.prefix)
        if name == stored or name in self.copies or self.is_unused(stored):
            return None
        for theirs, ours in self.layer_names:
            name = name.replace(theirs, ours)
        pairs = (pair for pair in zip(self.names, PARTS, strict=True) if name.startswith(pair[0]))
        return next((f"{ours}.{name.removeprefix(theirs)}" for theirs, ours in pairs), stored)

    def stored_name(self, own: str) -> str:
        part, _, name = own.partition(".")
        for theirs, ours in self.layer_names:
            name = name.replace(ours, theirs)
        return self.prefix + self.names[PARTS.index(part)] + name
