"""Will a head load, and will a server read it as jspec does? This reads only configs and tensor headers.

The servers' rules were read from the source of SGLang 1.0.1 and vLLM 0.36.0.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jspec.common.errors import JspecError
from jspec.heads.eagle import default_taps
from jspec.heads.files import describe_for, empty_head, open_head
from jspec.heads.files.own_target import loading_target_of
from jspec.heads.formats import format_of, specforge
from jspec.heads.formats.reading import TAPS_KEY, HeadDescription, HeadFiles
from jspec.heads.formats.writing import stored_variables
from jspec.heads.shipped import located
from jspec.models import hub
from jspec.models.expert_tensors import stacked
from jspec.models.loading import load_target
from jspec.models.outline import Outline
from jspec.models.rope import Rope
from jspec.models.weights import Stored, check_shapes
from jspec.storage.files import PathLike

Server = Literal["sglang", "vllm"]


@dataclass(frozen=True)
class HeadCheck:
    facts: dict[str, Any]
    problems: list[str]


def check_head(name: PathLike, target: str | None = None, server: Server | None = None) -> HeadCheck:
    """`target` defaults to the one that the head names, and then to jspec's default."""
    with loading_target_of(name, target, hub.DEFAULT_TARGET) as target:
        model = load_target(target, layers=False).shapes
    name = located(name, target)
    files = open_head(name, len(model.layers))
    facts: dict[str, Any] = {"target": model.origin.name, "format": format_of(files)}
    try:
        found = describe_for(model, files, name)
        facts |= {"architecture": found.arch} | _built(found, files.shapes, model, name)
    except JspecError as error:
        return HeadCheck(facts, [f"jspec cannot load it: {error}"])
    if server is None:
        return HeadCheck(facts, [])
    if found.arch != "eagle3":
        return HeadCheck(facts, ["jspec knows how the servers read EAGLE-3 heads only."])
    reading = _Reading(files, found, list(facts["taps"]), facts["draft vocabulary"], model)
    return HeadCheck(facts, [*_in_both(reading), *(_in_sglang if server == "sglang" else _in_vllm)(reading)])


def _built(
    found: HeadDescription, shapes: Mapping[str, tuple[int, ...]], model: Outline, name: PathLike
) -> dict[str, Any]:
    """Build the head from shapes alone, as `load_head` would from the weights."""
    facts: dict[str, Any] = {}
    unread = {ours: Stored(shapes[theirs], lambda: np.zeros(())) for theirs, ours in found.own_names.items()}
    own = {key: tensor.shape for key, tensor in stacked(unread, name).items() if key not in ("d2t", "t2d")}

    def build(model: Outline) -> None:
        vocabulary = jnp.arange(shapes["d2t"][0]) if "d2t" in shapes else None
        head = empty_head(found, model, vocabulary, name, lambda key, _: key in own)
        check_shapes(stored_variables(head), own, name)
        facts.update({"taps": head.taps, "layers": head.cache_layers, "draft vocabulary": len(head.token_ids())})

    jax.eval_shape(build, model)
    return facts


@dataclass(frozen=True)
class _Reading:
    """A head's files, and what jspec makes of them."""

    files: HeadFiles
    found: HeadDescription
    taps: list[int]
    vocabulary: int
    target: Outline

    def differing_flags(self, theirs: Mapping[str, Any]) -> Iterator[str]:
        for flag, value in theirs.items():
            if bool(value) != bool(self.found.options.get(flag)):
                yield f"It takes {flag} as {bool(value)}, and jspec as {not value}."

    def differing_taps(self, asked: Any, layer_json: Mapping[str, Any], last: int) -> Iterator[str]:
        """A server collects each layer once, in layer order, up to `last`."""
        taps = sorted({tap for tap in asked or default_taps(len(self.target.layers)) if 0 <= tap <= last})
        if taps != self.taps:
            yield f"It reads the taps {taps}, and jspec {self.taps}."
        count = layer_json.get("num_aux_hidden_states") or len(self.files.eagle_config.get(TAPS_KEY) or range(3))
        if count != len(self.taps):
            yield f"It sizes fc for {count} taps, not {len(self.taps)}. Set num_aux_hidden_states."


def _in_both(head: _Reading) -> Iterator[str]:
    if not head.found.options.get("norm_logits", True):
        yield "It always applies the final norm, and this head has none."
    if head.found.layer.head_size != (head.files.config.get("head_dim") or head.found.layer.head_size):
        yield f"It uses the head_dim of {head.files.config['head_dim']}, and jspec {head.found.layer.head_size}."
    stated = Rope.from_json(head.files.layer_json)
    if stated.fraction != head.found.layer.rope.fraction:
        yield "It obeys partial_rotary_factor, which the code that trains heads ignores. `jspec export` leaves it out."
    if "lm_head.weight" not in head.files.shapes and head.vocabulary != head.target.vocab_size:
        yield "It needs lm_head.weight for a reduced vocabulary. `jspec export` writes it."
    if any(name.startswith("later_layers.") for name in head.files.shapes):
        yield "It does not know jspec's names for the later layers. `jspec export` changes them."


def _in_sglang(head: _Reading) -> Iterator[str]:
    config, layer = head.files.config, head.found.layer
    if specforge.ARCHITECTURE not in (config.get("architectures") or ()):
        yield f"It loads only the architecture {specforge.ARCHITECTURE}. Use `jspec export --format specforge`."
        return
    written_by = head.files.eagle_config.get(TAPS_KEY)
    yield from head.differing_taps(written_by and [tap + 1 for tap in written_by], config, len(head.target.layers) - 1)
    yield from head.differing_flags({"norm_before_residual": False, "norm_output": config.get("norm_output")})
    if layer.qk_norm or layer.qkv_bias:
        yield "Its layer has no q/k norm and no attention bias, and it drops their tensors."
    if head.found.options.get("windows"):
        yield "It ignores the config's sliding window. Give it --speculative-draft-window-size."
    if head.found.options["layers"] > 1 and "layers.1.hidden_norm.weight" not in head.files.shapes:
        yield "It normalises a later layer's input with hidden_norm, which this head lacks."
    if config.get("tie_word_embeddings"):
        yield "It takes the embedding for the output rows, since tie_word_embeddings is set."
    if "lm_head.weight" not in head.files.shapes and config.get("draft_vocab_size") is not None:
        yield "It borrows the target's output rows only if draft_vocab_size is null."


def _in_vllm(head: _Reading) -> Iterator[str]:
    config, is_speculators = head.files.config, "speculators_model_type" in head.files.config
    layer_json = head.files.layer_json
    read_by = [tap + 1 for tap in layer_json.get("target_layer_ids") or ()] or head.files.eagle_config.get("layer_ids")
    yield from head.differing_taps(config.get(TAPS_KEY) or read_by, layer_json, len(head.target.layers))
    flags = {flag: config.get(flag) for flag in ("fc_norm", "norm_output")}
    flags["norm_before_fc"] = head.files.eagle_config.get("norm_before_fc", config.get("norm_before_fc"))
    yield from head.differing_flags(
        flags | {"norm_before_residual": config.get("norm_before_residual", is_speculators)}
    )
    if "d2t" in head.files.shapes and head.vocabulary == head.target.vocab_size:
        yield "It refuses d2t with a full vocabulary. Use `jspec export --format speculators`."
    if head.found.layer.qk_norm and not is_speculators and "Qwen3" not in str(config.get("architectures")):
        yield "Its Llama layer has no q/k norm. Use `jspec export --format speculators`."
    if specforge.recognises(config) and "layers.1.hidden_norm.weight" in head.files.shapes:
        yield "It normalises a later layer's input with input_layernorm, and jspec, as SGLang does, with hidden_norm."
