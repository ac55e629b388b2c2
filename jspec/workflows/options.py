"""`Run`, the record that says what a run is, and its parts. Flags, experiment files and manifests are views of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import jax

from jspec.build import (
    ControlFlowName,
    build_decoder,
    drafter_names,
    find_drafter,
    find_growth,
    find_logits_function,
    find_verifier,
)
from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.common.options import Location, Option, changed, flat_fields, from_flat, group, to_flat
from jspec.common.sharding import make_mesh
from jspec.core import plugins
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt, sample_count
from jspec.data.prompts import load_prompts, spread_over_categories
from jspec.data.tally import BadRows
from jspec.decode import Decoder
from jspec.devices.kernels import KernelName, platform_line
from jspec.engine.config import EngineConfig
from jspec.evaluation.measures import Measures
from jspec.heads.architectures import ARCHITECTURES
from jspec.heads.files import predicted_tokens_of
from jspec.heads.files.drafting import HEAD_DRAFTERS
from jspec.heads.shipped import head_for, is_shipped_name
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.models import hub
from jspec.models.checkpoint import loaded
from jspec.models.generation_config import read_generation_config, requested_settings
from jspec.models.loading import DTypeName, load_target
from jspec.models.outline import Outline
from jspec.storage.identity import without
from pallas_kernels import native

T = TypeVar("T")

# Each table of a method's own options, with the option that names the method and the way to find it.
METHODS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "drafter_options": ("drafter", find_drafter),
    "verifier_options": ("verifier", find_verifier),
    "growth_options": ("growth", find_growth),
    "logits_function_options": ("logits_function", find_logits_function),
    "arch_options": ("arch", partial(plugins.find, "architecture", built_in=ARCHITECTURES)),
}

# These and `cpu_tree` are at or near the fastest for both targets in experiments/cpu_trees.py, on 2 cores.
CPU_MIN_CONFIDENCE = 0.3
CPU_SHIPPED_VOCAB = 12_288


def cpu_tree() -> dict[str, int]:
    if native.available() and native.vector_path() == "avx512":  # Its product holds six rows in registers.
        return {"depth": 5, "width": 3, "nodes": 6}
    return {"depth": 3, "width": 2, "nodes": 4}


@dataclass(frozen=True)
class TargetOptions:
    """The arguments of `load_target`, whose docstring describes those that have none here."""

    arguments_of: ClassVar = (load_target,)

    target: Location | None = None
    """A folder, a Hugging Face name, or name@revision. The default is the one that a corpus or a head to train from
    was made with, and otherwise SmolLM2-135M-Instruct."""
    dtype: DTypeName = "auto"
    data_parallel: int = 1
    """Split each batch over this many devices, or groups of devices."""
    tensor_parallel: int = 1
    """Split the target and its cache over this many devices."""
    rope_scaling: float | str | None = None
    system: str | None = None
    chat_template: Location | None = None
    thinking: bool | None = None

    @property
    def name(self) -> str:
        return self.target or hub.DEFAULT_TARGET

    def load_target(self, layers: bool = True) -> Any:
        mesh = make_mesh(self.data_parallel, self.tensor_parallel)
        others = without(to_flat(self), "target", "data_parallel", "tensor_parallel")
        return load_target(self.name, mesh=mesh, layers=layers, **others)


@dataclass(frozen=True)
class MethodOptions:
    """The arguments of `build_decoder`, whose docstring describes those that have none here."""

    arguments_of: ClassVar = (build_decoder,)

    drafter: str | None = None
    """none, head (any head), eagle, dflash, dflash2, dspark, mtp, assistant, model, ngram, path/file.py:attr, or any
    two as A+B. Its own options are --drafter.NAME. The default, auto, is the drafter of --draft or of the head that
    ships, with ngram in generate."""
    draft: Location | None = None
    """The head or the small model: a folder or a Hugging Face name. shipped@N is a certain one of those that ship."""
    depth: int | None = None
    width: int | None = None
    nodes: int | None = None
    verifier: str | None = None
    """match, which is the default, rejection, block, typical, relaxed, or path/file.py:attr. Its own options are
    --verifier.NAME."""
    growth: str | None = None
    """How the tree grows: beam, best_first, fixed, or path/file.py:attr. Its own options are --growth.NAME. The default
    is best_first for a block head, and beam otherwise."""
    coupled: bool | None = None
    node_budget: int | None = None
    logits_function: str | None = None
    """path/file.py:attr, a function that changes the target's logits before each token is drawn. Its own options are
    --logits-function.NAME."""
    kernel: KernelName = "auto"
    control_flow: ControlFlowName = "auto"
    drafter_options: dict[str, Any] = field(default_factory=dict)
    verifier_options: dict[str, Any] = field(default_factory=dict)
    growth_options: dict[str, Any] = field(default_factory=dict)
    logits_function_options: dict[str, Any] = field(default_factory=dict)

    def build_decoder(self, target: Outline, **instead: Any) -> Decoder:
        arguments = without(to_flat(self), "draft")
        arguments.update({"drafter_options": self._all_drafter_options()}, **instead)
        return build_decoder(target, **{name: value for name, value in arguments.items() if value is not None})

    def _all_drafter_options(self) -> dict[str, Any]:
        if self.draft is None:
            return self.drafter_options
        require(
            self.takes("draft"),
            f"The drafter {self.drafter!r} takes no --draft. "
            "Use --drafter head for a head, or --drafter model for a small model.",
        )
        require(
            self.drafter_options.get("draft") in (None, self.draft), "--draft and --drafter.draft differ. Give one."
        )
        return self.drafter_options | {"draft": self.draft}

    def takes(self, option: str) -> bool:
        """Whether the drafter has this option."""
        return option in find_drafter(self.drafter or "none").options

    def _runs_a_head(self) -> bool:
        return bool({*drafter_names(self.drafter or "none")} & HEAD_DRAFTERS.keys() - {"mtp"})

    def reachable(self, depth: int) -> int:
        """`depth`, or less if the drafter is a block head that predicts fewer tokens. It loads no weights."""
        draft = self._all_drafter_options().get("draft")
        most = predicted_tokens_of(draft) if draft and self._runs_a_head() else None
        return min(depth, most or depth)

    def fastest_here(self) -> "MethodOptions":
        """On a CPU, with no tree given: a small tree and cheap drafting, for one request at a time."""
        has_tree = (self.depth, self.width, self.nodes) != (None, None, None) or self.growth_options.get("paths")
        if has_tree or self.drafter == "none" or jax.default_backend() != "cpu":
            return self
        given, cheap = self._all_drafter_options(), dict[str, Any]()
        if self.takes("min_confidence") and not given.get("arch"):
            cheap["min_confidence"] = CPU_MIN_CONFIDENCE
        if self._runs_a_head() and is_shipped_name(given.get("draft") or "shipped"):
            cheap["draft_vocab"] = CPU_SHIPPED_VOCAB
        tree = cpu_tree()
        tree["depth"] = self.reachable(tree["depth"])
        return changed(self, drafter_options=cheap | self.drafter_options, **tree)


@dataclass(frozen=True)
class PromptFile:
    prompts: Location | None = None
    """A file, a folder, a pattern or an hf://datasets/ path. Or a set: spec-bench, mt-bench, gsm8k, math500,
    humaneval, mbpp, alpaca, speed-bench:DIR, or builtin for 20 model-written prompts."""
    column: str | None = None
    """Where a row's prompt or conversation is, if the usual names do not say."""
    bad_rows: BadRows = "refuse"
    """skip leaves out the rows that cannot be used, and counts them by cause."""


@dataclass(frozen=True)
class Decoding:
    """The part of a run that every command which decodes has."""

    model: TargetOptions = group(TargetOptions)
    method: MethodOptions = group(MethodOptions)
    settings: Settings = group(Settings)
    engine: EngineConfig = group(EngineConfig)
    generation_config: bool = False
    """Sample as the target's generation_config.json says. Options that are given still win."""

    shipped_drafter: ClassVar[str] = "eagle"  # The default, for a target that a head ships for.

    def load(self, layers: bool = True) -> Decoder:
        """The method is built first, so that a mistake in it does not wait for the target's layers to load."""
        decoder = self.method.build_decoder(self.model.load_target(layers=False))
        say(platform_line(decoder.target, decoder.kernel))
        return loaded(decoder) if layers else decoder


@dataclass(frozen=True)
class Run(Decoding):
    """What `jspec bench`, or one cell of an experiment, measures."""

    file: PromptFile = group(PromptFile, prompts="builtin")
    limit: int | None = None
    """A second spelling of subset."""
    subset: int | None = None
    """Take this many prompts, with each of the set's groups in its true proportion."""
    spread: bool = False
    """With subset, take the first prompt of each category, then the second, and so on, whatever their proportions."""
    category: tuple[str, ...] = ()
    """Take only these categories or groups."""
    samples: int | None = None
    """Draw this many samples for each prompt. Intervals take them as one unit."""
    replay: bool = False
    """Record the target once, and compute the rounds from that. Gives no speed."""
    recordings: Location | None = None
    """The folder for recordings. The default is in the user's cache."""
    hidden_states: HiddenStatesConfig = group(HiddenStatesConfig)
    trace: int = 0
    """Store every round's tree for this many samples."""
    baseline: bool = True
    """In a live run, also time plain decoding and the stages of a round."""
    measures: Measures = group(Measures)

    def __post_init__(self) -> None:
        sample_count(self.samples)

    def load_prompts(self) -> list[Prompt]:
        reading = without(to_flat(self.file), "prompts")
        load = partial(load_prompts, str(self.file.prompts), category=self.category, **reading)
        if not self.spread:
            return load(limit=self.limit, subset=self.subset)
        counts = {count for count in (self.limit, self.subset) if count is not None}
        require(len(counts) == 1, "spread needs one number of prompts. Give subset.")
        return spread_over_categories(load(), counts.pop())


def resolve(cls: type[T], given: Mapping[str, Any], what: str = "option") -> T:
    """The record of the options that were `given`, and of the defaults that follow from them."""
    values = with_drafter(cls, given)
    record: Any = from_flat(cls, values, what)
    if getattr(record, "generation_config", False):
        record = from_flat(cls, _settings_of(record.model.name) | values, what)
    return record


def _settings_of(target: str) -> dict[str, Any]:
    asked = requested_settings(read_generation_config(hub.fetch(target, hub.SMALL_FILES)[0]))
    if not asked:
        warn(f"generation_config has no effect, since {target} asks for no sampling settings.", once=True)
    return asked


def with_drafter(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and the drafter that follows from the target and from `draft`, if it names none."""
    shipped = getattr(cls, "shipped_drafter", None)
    if shipped is None or given.get("drafter") not in (None, "auto"):
        return dict(given)
    if given.get("draft"):
        return {**given, "drafter": "+".join(["head", *drafter_names(shipped)[1:]])}
    return {**given, "drafter": shipped if head_for(str(given.get("target") or hub.DEFAULT_TARGET)) else "none"}


def options_of_methods(cls: type, given: Mapping[str, Any]) -> dict[str, Mapping[str, Option]]:
    """For each table such as drafter_options, the options that it takes beside those `given`."""
    known, values = flat_fields(cls), with_drafter(cls, given)
    return {
        table: find(str(name)).options
        for table, (kind, find) in METHODS.items()
        if table in known and (name := values.get(kind, known[kind].default))
    }
