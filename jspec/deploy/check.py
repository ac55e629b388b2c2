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
        facts["architecture"] = found.arch
        head = _head_of_shapes(found, files, model, name)
    except JspecError as error:
        return HeadCheck(facts, [f"jspec cannot load it: {error}"])
    facts |= {"taps": head.taps, "layers": head.cache_layers, "draft vocabulary": head.lm_head.weight.shape[0]}
    if server is None:
        return HeadCheck(facts, [])
    if found.arch != "eagle3":
        return HeadCheck(facts, ["jspec knows how the servers read EAGLE-3 heads only."])
    return HeadCheck(facts, [*_in_both(files, head), *(_in_sglang if server == "sglang" else _in_vllm)(files, head)])


def _head_of_shapes(found: HeadDescription, files: HeadFiles, model: Outline, name: PathLike) -> Any:
    """The head that `load_head` would give, with a shape in place of each array."""
    unread = {ours: Stored(files.shapes[theirs], lambda: np.zeros(())) for theirs, ours in found.own_names.items()}
    own = {key: tensor.shape for key, tensor in stacked(unread, name).items() if key not in ("d2t", "t2d")}

    def build(model: Outline) -> Any:
        vocabulary = jnp.arange(files.shapes["d2t"][0]) if "d2t" in files.shapes else None
        head = empty_head(found, model, vocabulary, name, lambda key, _: key in own)
        check_shapes(stored_variables(head), own, name)
        return head

    return jax.eval_shape(build, model)


def _differing_flags(head: Any, theirs: Mapping[str, Any]) -> Iterator[str]:
    for flag, value in theirs.items():
        if bool(value) != getattr(head.config, flag):
            yield f"It takes {flag} as {bool(value)}, and jspec as {not value}."


def _differing_taps(files: HeadFiles, head: Any, asked: Any, reads_tap_l: bool) -> Iterator[str]:
    """A server collects each layer once, in layer order."""
    layers = files.target_layers or 0
    taps = sorted({*(asked or default_taps(layers))} & {*range(layers + reads_tap_l)})
    if taps != list(head.taps):
        yield f"It reads the taps {taps}, and jspec {list(head.taps)}."
    count = files.layer_json.get("num_aux_hidden_states") or len(files.eagle_config.get(TAPS_KEY) or range(3))
    if count != len(head.taps):
        yield f"It sizes fc for {count} taps, not {len(head.taps)}. Set num_aux_hidden_states."


def _in_both(files: HeadFiles, head: Any) -> Iterator[str]:
    if not head.config.norm_logits:
        yield "It always applies the final norm, and this head has none."
    if head.layer_config.head_size != (files.config.get("head_dim") or head.layer_config.head_size):
        yield f"It uses the head_dim of {files.config['head_dim']}, and jspec {head.layer_config.head_size}."
    stated = Rope.from_json(files.layer_json)
    if stated.fraction != head.layer_config.rope.fraction:
        yield "It obeys partial_rotary_factor, which the code that trains heads ignores. `jspec export` leaves it out."
    if "lm_head.weight" not in files.shapes and head.lm_head.weight.shape[0] != head.target_sizes[1]:
        yield "It needs lm_head.weight for a reduced vocabulary. `jspec export` writes it."
    if any(name.startswith("later_layers.") for name in files.shapes):
        yield "It does not know jspec's names for the later layers. `jspec export` changes them."


def _in_sglang(files: HeadFiles, head: Any) -> Iterator[str]:
    config, layer = files.config, head.layer_config
    if specforge.ARCHITECTURE not in (config.get("architectures") or ()):
        yield f"It loads only the architecture {specforge.ARCHITECTURE}. Use `jspec export --format specforge`."
        return
    written_by = files.eagle_config.get(TAPS_KEY)
    yield from _differing_taps(files, head, written_by and [tap + 1 for tap in written_by], reads_tap_l=False)
    yield from _differing_flags(head, {"norm_before_residual": False, "norm_output": config.get("norm_output")})
    if layer.qk_norm or layer.qkv_bias:
        yield "Its layer has no q/k norm and no attention bias, and it drops their tensors."
    if any(head.windows):
        yield "It ignores the config's sliding window. Give it --speculative-draft-window-size."
    if head.cache_layers > 1 and "layers.1.hidden_norm.weight" not in files.shapes:
        yield "It normalises a later layer's input with hidden_norm, which this head lacks."
    if config.get("tie_word_embeddings"):
        yield "It takes the embedding for the output rows, since tie_word_embeddings is set."
    if "lm_head.weight" not in files.shapes and config.get("draft_vocab_size") is not None:
        yield "It borrows the target's output rows only if draft_vocab_size is null."


def _in_vllm(files: HeadFiles, head: Any) -> Iterator[str]:
    config, is_speculators = files.config, "speculators_model_type" in files.config
    read_by = [tap + 1 for tap in files.layer_json.get("target_layer_ids") or ()] or files.eagle_config.get("layer_ids")
    yield from _differing_taps(files, head, config.get(TAPS_KEY) or read_by, reads_tap_l=True)
    flags = {flag: config.get(flag) for flag in ("fc_norm", "norm_output")}
    flags["norm_before_fc"] = files.eagle_config.get("norm_before_fc", config.get("norm_before_fc"))
    yield from _differing_flags(
        head, flags | {"norm_before_residual": config.get("norm_before_residual", is_speculators)}
    )
    if "d2t" in files.shapes and head.lm_head.weight.shape[0] == head.target_sizes[1]:
        yield "It refuses d2t with a full vocabulary. Use `jspec export --format speculators`."
    if head.layer_config.qk_norm and not is_speculators and "Qwen3" not in str(config.get("architectures")):
        yield "Its Llama layer has no q/k norm. Use `jspec export --format speculators`."
    if specforge.recognises(config) and "layers.1.hidden_norm.weight" in files.shapes:
        yield "It normalises a later layer's input with input_layernorm, and jspec, as SGLang does, with hidden_norm."
