"""The options of a run, in groups. They are shared by flags, experiment files and manifests."""

import contextlib
import dataclasses
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax

from jspec.build import (
    ControlFlowName,
    build_decoder,
    drafter_names,
    find_drafter,
    find_growth,
    find_verifier,
    tree_shape,
)
from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.common.option_groups import changed, group
from jspec.common.sharding import make_mesh
from jspec.core import plugins
from jspec.core.settings import Settings
from jspec.core.tree import DEFAULT_DEPTH, MAX_NODES
from jspec.decode import Decoder
from jspec.devices.kernels import KernelName, platform_line
from jspec.drafters.eagle import HEAD_DEPTH
from jspec.drafters.growth import GROWTH_RULES
from jspec.drafters.ngram import NGRAM_DEPTH
from jspec.engine.config import EngineConfig
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.drafting import HEAD_DRAFTERS
from jspec.heads.files import predicted_tokens_of
from jspec.heads.shipped import head_for, is_shipped_name
from jspec.models import hub
from jspec.models.checkpoint import holds_unread_weights, read_weights
from jspec.models.generation_config import read_generation_config, requested_settings
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.loading import DTypeName, load_target
from jspec.models.model import Model

# Each table of a method's own options, with the key that names the method and the way to find it.
METHODS: dict[str, tuple[str, Callable[[str], plugins.Factory]]] = {
    "drafter_options": ("drafter", find_drafter),
    "verifier_options": ("verifier", find_verifier),
    "growth_options": ("growth", find_growth),
    "arch_options": ("arch", lambda name: plugins.find("architecture", name, ARCHITECTURES)),
}

_KNOWN_DEPTHS = {"eagle": HEAD_DEPTH, "model": DEFAULT_DEPTH, "ngram": NGRAM_DEPTH}

# At or near the fastest for both targets in experiments/cpu_trees.py. No other platform has been measured.
CPU_TREE = {"depth": 7, "width": 4, "nodes": 8}
CPU_MIN_CONFIDENCE = 0.3
CPU_SHIPPED_VOCAB = 12_288


@dataclass(frozen=True)
class ModelOptions:
    target: str = DEFAULT_TARGET
    """A folder, a Hugging Face name, or name@revision."""
    dtype: DTypeName = "auto"
    """auto is float32 on a CPU and bfloat16 elsewhere."""
    data_parallel: int = 1
    """Split each batch over this many devices, or groups of devices."""
    tensor_parallel: int = 1
    """Split the target and its cache over this many devices."""
    rope_scaling: float | str | None = None
    """Stretch the target's context by this factor, with YaRN. It also takes the JSON of a Qwen model card."""

    def load_target(self, layers: bool = True, **chat: Any) -> Model:
        mesh = make_mesh(self.data_parallel, self.tensor_parallel)
        return load_target(
            self.target, dtype=self.dtype, mesh=mesh, layers=layers, rope_scaling=self.rope_scaling, **chat
        )


@dataclass(frozen=True)
class TargetOptions(ModelOptions):
    system: str | None = None
    """The system prompt, in place of the template's own."""
    chat_template: str | None = None
    """A Jinja file, or 'none' for plain text. The default is the model's own."""
    thinking: bool | None = None
    """The thinking switch of templates that have one, such as Qwen3's."""

    def load_target(self, layers: bool = True, **_: Any) -> Model:
        return super().load_target(layers, system=self.system, chat_template=self.chat_template, thinking=self.thinking)


@dataclass(frozen=True)
class MethodOptions:
    drafter: str = "auto"
    """none, head (any head), eagle, dflash, dspark, mtp, model, ngram, path/file.py:attr, or any two as A+B. Its own
    options are --drafter.NAME. auto is the drafter of --draft or of the head that ships, with ngram in generate."""
    draft: str | None = None
    """The head or the small model: a folder or a Hugging Face name. shipped@N is a certain one of those that ship."""
    depth: int | None = None
    """Draft levels below the root. The default is 6 for an EAGLE head, a block head's whole block, 10 for ngram, and
    otherwise 4."""
    width: int | None = None
    """Children per expanded node, and nodes expanded per level. 1 is a chain. The default is 4."""
    nodes: int | None = None
    """Tree size, root included. The default is 16, or all that depth and width can fill."""
    verifier: str = "match"
    """match, rejection, block, typical, relaxed, or path/file.py:attr. Its own options are --verifier.NAME."""
    growth: str | None = None
    """How the tree grows: beam, best_first, fixed, or path/file.py:attr. Its own options are --growth.NAME. The default
    is best_first for a block head, and beam otherwise."""
    coupled: bool | None = None
    """Rank the drafter's choices with the noise that the target will sample with. It needs the verifier match, under
    which it is the default."""
    kernel: KernelName = "auto"
    """auto is xla on a CPU. On a GPU it is the first of mosaic, pallas and xla that suits it and passes a check."""
    control_flow: ControlFlowName = "auto"
    """The form of a round's loops, which changes speed and rounding. auto is loops on a CPU and unrolled elsewhere."""
    drafter_options: dict[str, Any] = field(default_factory=dict)
    verifier_options: dict[str, Any] = field(default_factory=dict)
    growth_options: dict[str, Any] = field(default_factory=dict)

    def all_drafter_options(self) -> dict[str, Any]:
        if self.draft is None:
            return self.drafter_options
        require(
            "draft" in find_drafter(self.drafter).option_names,
            f"The drafter {self.drafter!r} takes no --draft. "
            "Use --drafter head for a head, or --drafter model for a small model.",
        )
        require(
            self.drafter_options.get("draft") in (None, self.draft), "--draft and --drafter.draft differ. Give one."
        )
        return self.drafter_options | {"draft": self.draft}

    def check(self) -> None:
        """Refuse what can be refused without the target, which may take minutes to load."""
        find_drafter(self.drafter).config(self.all_drafter_options())
        verifier = find_verifier(self.verifier)
        verifier.config(self.verifier_options)
        if self.growth is not None:
            find_growth(self.growth).config(self.growth_options)
        if self.drafter != "none":
            # Until a head or a user's code is loaded, its rule is unknown, so the one that allows most is assumed.
            names = drafter_names(self.drafter)
            is_known = {*names} <= _KNOWN_DEPTHS.keys()
            name = self.growth if self.growth in GROWTH_RULES else "beam" if is_known and not self.growth else None
            rule = find_growth(name or "best_first")(self.growth_options if name else None)
            depth = self.depth
            if depth is None and not self.growth_options.get("paths"):  # Likewise for its default depth.
                depth = min(map(_KNOWN_DEPTHS.__getitem__, names)) if is_known else MAX_NODES
            tree_shape(verifier.build, depth, self.width, self.nodes, rule, bool(self.coupled))  # type: ignore[arg-type]

    def predicted_tokens(self) -> int | None:
        """The limit of a block head, without loading it. None for any other drafter."""
        draft = self.draft or self.drafter_options.get("draft")
        return predicted_tokens_of(draft) if draft and self._runs_a_head() else None

    def _runs_a_head(self) -> bool:
        return bool({*drafter_names(self.drafter)} & HEAD_DRAFTERS.keys() - {"mtp"})

    def fastest_here(self) -> "MethodOptions":
        """On a CPU, with no tree given: a small tree and cheap drafting, for one request at a time."""
        has_tree = (self.depth, self.width, self.nodes) != (None, None, None) or self.growth_options.get("paths")
        if has_tree or self.drafter == "none" or jax.default_backend() != "cpu":
            return self
        options, known = dict(self.drafter_options), find_drafter(self.drafter).option_names
        if "min_confidence" in known and not options.get("arch") and options.get("min_confidence") is None:
            options["min_confidence"] = CPU_MIN_CONFIDENCE
        is_shipped = is_shipped_name(draft) if (draft := self.draft or options.get("draft")) else True
        if self._runs_a_head() and is_shipped and options.get("draft_vocab") is None:
            options["draft_vocab"] = CPU_SHIPPED_VOCAB
        reach = self.predicted_tokens() or CPU_TREE["depth"]
        return changed(self, drafter_options=options, **CPU_TREE | {"depth": min(CPU_TREE["depth"], reach)})

    def build_decoder(self, target: Model) -> Decoder:
        """The layers of a target that was loaded without them are read only if a method turns out to use them."""
        if (
            not target.origin.has_layers
            and ":" in f"{self.drafter}{self.verifier}{self.drafter_options.get('arch')}{self.growth}"
        ):
            with contextlib.suppress(Exception):  # A user's code may fail in any way on weights that are only shapes.
                decoder = self._build(target)
                if not holds_unread_weights((decoder.drafter, decoder.verifier)):
                    return decoder
            read_weights(target)
        return self._build(target)

    def _build(self, target: Model) -> Decoder:
        return build_decoder(
            target, self.drafter, self.verifier, depth=self.depth, width=self.width, nodes=self.nodes,
            kernel=self.kernel, control_flow=self.control_flow, drafter_options=self.all_drafter_options(),
            verifier_options=self.verifier_options, growth=self.growth, growth_options=self.growth_options,
            coupled=self.coupled,
        )  # fmt: skip


@dataclass(frozen=True)
class DecodingOptions:
    model: TargetOptions = group(TargetOptions)
    method: MethodOptions = group(MethodOptions)
    settings: Settings = group(Settings)
    engine: EngineConfig = group(EngineConfig)
    generation_config: bool = False
    """Sample as the target's generation_config.json says. Options that are given still win."""

    shipped_drafter: ClassVar[str] = "eagle"

    @classmethod
    def drafter_for(cls, drafter: str, target: str, draft: str | None = None) -> str:
        """The drafter's name, with "auto" settled."""
        if drafter == "auto" and draft:
            return cls.shipped_drafter.replace("eagle", "head")
        return drafter if drafter != "auto" else cls.shipped_drafter if head_for(target) else "none"

    def __post_init__(self) -> None:
        drafter = self.drafter_for(self.method.drafter, self.model.target, self.method.draft)
        object.__setattr__(self, "method", dataclasses.replace(self.method, drafter=drafter))

    def load(self, layers: bool = True) -> Decoder:
        """Check the options, load the models, and say where they will run."""
        self.method.check()
        target = self.model.load_target(layers)
        decoder = self.method.build_decoder(target)
        say(platform_line(target, decoder.kernel))
        return decoder


def with_generation_config(options: Any, given: Container[str]) -> Any:
    """If `options` ask for it, the target's own settings in place of those whose names are not `given`."""
    if not getattr(options, "generation_config", False):
        return options
    target = options.model.target
    asked = requested_settings(read_generation_config(hub.fetch(target, hub.SMALL_FILES)[0]))
    if not asked:
        warn(f"generation_config has no effect, since {target} asks for no sampling settings.", once=True)
    return changed(options, **{name: value for name, value in asked.items() if name not in given})
