"""A layer's sizes, and how it departs from Llama's. A family is mostly a function from its config to these."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Protocol

from flax import nnx

from jspec.common.errors import JspecError, require
from jspec.models.mixer import Mixer
from jspec.models.rope import Rope


@dataclass(frozen=True)
class LayerConfig:
    """The sizes of a Llama-style layer. A target's is `target.layer_config`; `dataclasses.replace` makes a smaller
    one.
    """

    hidden_size: int
    """H, the size of the residual stream."""
    mlp_size: int
    """The MLP's inner size."""
    heads: int
    """Hq, the query heads."""
    kv_heads: int
    """Hkv, the key-value heads, which must divide them."""
    head_size: int
    """D, the size of a head."""
    rope: Rope = Rope()
    """The position embedding."""
    norm_eps: float = 1e-6
    """The epsilon of its norms."""
    qkv_bias: bool = False
    """Whether queries, keys and values have biases."""
    output_bias: bool = False
    """Whether attention's output has one."""
    mlp_bias: bool = False
    """Whether the MLP has them."""
    qk_norm: bool = False
    """Whether queries and keys are normalised, as in Qwen3."""

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "LayerConfig":
        """From a Hugging Face `config`."""
        activation = config.get("hidden_act", "silu")
        require(activation == "silu", f"The activation {activation!r} is not supported, only 'silu'.")
        try:
            hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
            return cls(
                hidden_size,
                config["intermediate_size"],
                heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or hidden_size // heads,
                rope=Rope.from_json(config),
                norm_eps=config.get("rms_norm_eps", cls.norm_eps),
                qkv_bias=bool(config.get("attention_bias")),
                output_bias=bool(config.get("attention_bias")),
                mlp_bias=bool(config.get("mlp_bias")),
            )
        except KeyError as error:
            raise JspecError(f"config.json has no {error}.") from None

    def to_json(self) -> dict[str, Any]:
        """As part of a Hugging Face config."""
        return {
            "model_type": "qwen3" if self.qk_norm else "llama",
            "hidden_act": "silu",
            "hidden_size": self.hidden_size,
            "intermediate_size": self.mlp_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rms_norm_eps": self.norm_eps,
            "attention_bias": self.qkv_bias,
            "mlp_bias": self.mlp_bias,
            **self.rope.to_json(),
        }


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
    gelu: bool | None = None  # Whether the gate is GELU, and not SiLU.

    def __post_init__(self) -> None:
        require(
            self.count % self.groups == 0 and 1 <= self.per_token <= self.count // self.groups * self.groups_per_token,
            f"num_experts_per_tok is {self.per_token}, which {self.count} experts in {self.groups} groups rule out.",
        )


class MixerPlan(Protocol):
    """A frozen dataclass with the sizes of a mixer other than attention."""

    attribute: ClassVar[str]  # The mixer's name in its layer, and so in the names of its tensors.

    def build(self, sizes: LayerConfig, index: int, rngs: nnx.Rngs) -> Mixer: ...


@dataclass(frozen=True)
class LayerPlan:
    """A layer's sizes, and how it departs from Llama's. Give it to `DecoderLayer` in place of a `LayerConfig`."""

    sizes: LayerConfig
    """Those of attention and the MLP."""
    window: int = 0
    """How many of the latest tokens it sees. 0 is all."""
    experts: ExpertPlan | None = None
    """A mixture of experts, in place of the MLP."""
    mixer: MixerPlan | None = None
    """Another mixer, in place of attention: a frozen dataclass with `attribute` and `build(sizes, index, rngs)`."""
    offset_norms: bool = False
    """Whether its norms multiply by 1 + weight."""
    output_norms: bool = False
    """Whether the outputs of the mixer and the MLP are normalised too."""
    gated_attention: bool = False
    """Whether each query head has a sigmoid gate on its output."""
    sinks: bool = False
    """Whether each query head has a learned logit that joins its softmax."""
    score_scale: float | None = None
    """What attention's scores are multiplied by, in place of 1 / sqrt(head size)."""
    residual_scale: float = 1.0
    """What the outputs of the mixer and the MLP are multiplied by."""
    gelu: bool = False
    """Whether the MLP's gate is GELU, and not SiLU."""

    @property
    def is_llama(self) -> bool:
        """Whether it has Llama's weights and arithmetic. A window concerns only the cache."""
        return replace(self, window=0) == LayerPlan(self.sizes)


# Modules that follow Llama's plan take it from their class, since the identity of a user's head hashes its attributes.
LLAMA = LayerPlan(LayerConfig(0, 0, 0, 0, 0))


def as_plan(config: LayerConfig | LayerPlan) -> LayerPlan:
    return config if isinstance(config, LayerPlan) else LayerPlan(config)
