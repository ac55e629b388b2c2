"""Write a head for another tool or an engine, or refuse one that it would misread."""

import contextlib
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from jspec.common.errors import JspecError, require, unknown
from jspec.core.tree import DEFAULT_DEPTH, DEFAULT_WIDTH, TreeShape
from jspec.deploy.engines import ENGINES, EngineName, support_for
from jspec.deploy.engines.scripts import Deployment, measuring_script
from jspec.deploy.engines.support import Support
from jspec.heads.eagle import default_taps
from jspec.heads.formats import FORMATS
from jspec.heads.formats.features import features_of, kind_of
from jspec.heads.formats.reading import EXPORT_MARK
from jspec.heads.formats.writing import Export
from jspec.heads.head import Head
from jspec.models.origin import Origin
from jspec.models.outline import Outline
from jspec.models.weights import WEIGHTS_FILE, write_tensors
from jspec.storage.files import PathLike, write_json, write_text

FormatName = Literal["safeailab", "specforge", "speculators", "dflash", "mtp", "assistant"]
_IN_NO_FORMAT = "norm_logits=False", "windows of several sizes", "RoPE on part of each head"


def export_head(head: Head, target: Outline, format: FormatName, out: PathLike) -> None:
    """Write a head for another tool, with a model card. A head that the format cannot express is refused.

    Args:
        head: The head.
        target: The model that it drafts for.
        format: "safeailab" for EAGLE's own code, "specforge" for SGLang, "speculators" for vLLM, "dflash" for a
            block head in z-lab's code and SGLang, "mtp" for an MTP layer under the target's own tensor names, or
            "assistant" for Gemma 4's in transformers.
        out: A new or empty folder.
    """
    if format not in get_args(FormatName):
        raise unknown("format", format, get_args(FormatName))
    head.check_fits(target)
    if obstacles := _obstacles(head, target, format):
        others = [name for name in get_args(FormatName) if not _obstacles(head, target, name)]
        way_out = f"Use the format {' or '.join(others)}." if others else "No other format can either."
        raise JspecError(f"The format {format} cannot express this head's {', '.join(obstacles)}. {way_out}")
    _write(FORMATS[format].write(head, target), {"README.md": _model_card(head, target, format)}, Path(out))


def export_for(
    head: Head, target: Outline, engine: EngineName, out: PathLike, *, depth: int | None = None,
    width: int | None = None, nodes: int | None = None,
) -> list[str]:  # fmt: skip
    """Write a head for an engine, with scripts that convert, serve and measure it. A head that the engine would
    misread is refused.

    Args:
        head: The head. In float32, the scripts make llama.cpp and OpenVINO compute and cache in float32 too.
        target: The model that it drafts for.
        engine: "vllm", "sglang", "llama.cpp" or "openvino".
        out: A new or empty folder.
        depth: Levels below the root. The default is 4. A block head always drafts its whole block.
        width: The most children of a node. The default is 4 where the engine has trees, and otherwise 1.
        nodes: The tree's size, root included. The default is 16, or the whole chain.

    Returns:
        The names of the scripts, in the order in which to run them.
    """
    head.check_fits(target)
    require(target.origin.folder != Origin.folder, "An engine needs the target's files. Load it with load_target.")
    support = support_for(head, target, engine)
    if isinstance(support, list):
        raise JspecError(f"{engine} would not run this head as jspec does. {' '.join(support)}")
    deployment = Deployment(head, target.origin, support, _tree(head, support, engine, depth, width, nodes))
    config, tensors = FORMATS[support.format].write(head, target)
    tables = {"model.embed_tokens": target.embed_tokens, "model.norm": target.norm, "lm_head": target.lm_head}
    for name in support.target_tables:
        if (table := tables[name]) is not None:
            tensors[f"{name}.weight"] = np.asarray(table.weight[...])
    texts = ENGINES[engine].scripts(deployment) | {"measure.sh": measuring_script(deployment)}
    scripts = [name for name in texts if name.endswith(".sh")]
    steps = "".join(f"sh {name}\n" for name in scripts)
    card = (
        f"{_model_card(head, target, support.format)}\nTo serve it with {engine} and measure it:\n\n```sh\n{steps}```\n"
    )
    # Without this key transformers assumes token 2, at which OpenVINO would stop drafting.
    ends = {"eos_token_id": target.end_tokens[0]} if target.end_tokens else {}
    _write(({**ends, **config, **support.config}, tensors), texts | {"README.md": card}, Path(out))
    return scripts


def _tree(
    head: Head, support: Support, engine: str, depth: int | None, width: int | None, nodes: int | None
) -> TreeShape:
    block = head.predicted_tokens
    require(
        block is None or depth in (None, block),
        f"{engine} makes the block as long as the depth, and the head was trained to predict {block} tokens. "
        "Leave depth out, or train with another --arch.block-size.",
    )
    require(support.trees or width in (None, 1), f"{engine} drafts only chains with this head. Leave width out.")
    depth = (block or DEFAULT_DEPTH) if depth is None else depth
    if width is None:
        width = DEFAULT_WIDTH if support.trees else 1
    require(
        width != 1 or nodes in (None, depth + 1), f"A chain of depth {depth} has {depth + 1} nodes. Leave nodes out."
    )
    tree = TreeShape.checked(depth, width, depth + 1 if width == 1 else nodes)
    require(max(depth, width) < tree.nodes, f"{tree.nodes} nodes are too few for that depth and width. Raise nodes.")
    return tree


def _write(export: Export, texts: dict[str, str], out: Path) -> None:
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} is not empty. Use a new folder.")
    config, tensors = export
    dtype = next(tensor.dtype.name for name, tensor in tensors.items() if name.endswith("proj.weight"))
    try:
        write_tensors(out / WEIGHTS_FILE, tensors)
        for name, text in texts.items():
            write_text(out / name, text)
        write_json(out / "config.json", config | {"torch_dtype": dtype})
    except BaseException:
        for name in (WEIGHTS_FILE, *texts):  # The folder must be empty for the next try.
            with contextlib.suppress(OSError):
                (out / name).unlink()
        raise


def _obstacles(head: Head, target: Outline, format: str) -> list[str]:
    kind, lacks, layers = kind_of(head), FORMATS[format].LACKS, len(target.layers)
    if kind not in lacks:
        return [f"architecture, {kind or type(head).__name__}"]
    if kind == "mtp":
        return [] if target.mtp else ["target, whose family has no names for an MTP layer"]
    found = [name for name in features_of(head) if name in (*lacks[kind].split(", "), *_IN_NO_FORMAT)]
    allowed = {"safeailab": default_taps(layers), "speculators": range(layers + 1)}.get(format, range(1, layers))
    is_count_wrong = format in ("safeailab", "specforge") and len(head.taps) != 3
    # Other tools collect each layer once, in layer order.
    if kind not in ("eagle1", "assistant") and (is_count_wrong or list(head.taps) != sorted({*head.taps} & {*allowed})):
        found.append(f"taps {list(head.taps)}")
    return found


def _model_card(head: Head, target: Outline, format: str) -> str:
    training = head.notes.get("training", {})
    facts = {
        "Format": f"{format}, read by {FORMATS[format].READERS}",
        "Target revision": target.origin.revision,
        "Taps (layers whose input is read)": list(head.taps),
        "Draft vocabulary": f"{len(head.token_ids())} of {target.vocab_size} tokens",
        **{
            f"Training {key}": training.get(key)
            for key in ("steps", "batch_tokens", "unroll", "optimizer", "learning_rate", "seed")
        },
    }
    kind = type(head).__name__.replace("BlockHead", "DFlash")
    listed = "".join(f"- {name}: {value}\n" for name, value in facts.items() if value is not None)
    # Only a Hub name is valid there, and only a model from the Hub has a revision.
    base_model = f"base_model: {target.origin.bare_name}\n" if target.origin.revision else ""
    return (
        f"---\n{base_model}tags:\n- speculative-decoding\n- {kind.lower()}\n---\n\n"
        f"# {kind} draft head for `{target.origin.bare_name}`\n\n"
        f"{EXPORT_MARK}. It drafts for that target and generates nothing by itself.\n\n{listed}"
    )
