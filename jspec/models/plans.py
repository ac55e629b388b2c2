"""How one layer departs from Llama's. A family is mostly a function from its config to these."""

from dataclasses import dataclass, replace
from typing import Literal

from jspec.common.errors import require
from jspec.models.layers import LayerConfig


@dataclass(frozen=True)
class ExpertPlan:
    """A mixture of experts in place of the MLP."""

    count: int
    per_token: int
    size: int  # The inner size of each.
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # With sigmoid, a stored bias helps to choose.
    renormalise: bool = True  # Whether the chosen experts' weights are made to sum to 1.
    scale: float = 1.0
    groups: int = 1  # Experts are chosen only from the best few of so many groups.
    groups_per_token: int = 1
    shared_size: int = 0  # Of an MLP that every token passes through as well.
    shared_is_gated: bool = False
    bias: bool = False
    clamp: tuple[float, float] | None = None  # For gpt-oss's activation: its limit, and the slope of its gate.

    def __post_init__(self) -> None:
        require(
            self.count % self.groups == 0 and 1 <= self.per_token <= self.count // self.groups * self.groups_per_token,
            f"num_experts_per_tok is {self.per_token}, which {self.count} experts in {self.groups} groups rule out.",
        )


@dataclass(frozen=True)
class DeltaPlan:
    """A Gated DeltaNet in place of attention."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # Of its convolution.

    @property
    def channels(self) -> int:
        """Queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class LayerPlan:
    sizes: LayerConfig
    window: int = 0  # How many of the latest tokens it sees. 0 is all.
    experts: ExpertPlan | None = None
    recurrent: DeltaPlan | None = None
    offset_norms: bool = False  # Its norms multiply by 1 + weight.
    output_norms: bool = False  # What attention and the MLP add is normalised too.
    gated_attention: bool = False
    sinks: bool = False
    score_scale: float | None = None  # In place of 1 / sqrt(head size).
    residual_scale: float = 1.0
    gelu: bool = False

    @property
    def is_llama(self) -> bool:
        """Whether Llama's layer computes it. A window is a matter for the cache alone."""
        return replace(self, window=0) == LayerPlan(self.sizes)

    @property
    def cache_kind(self) -> str:
        return "recurrent" if self.recurrent else "window" if self.window else "full"
