"""Write a head for other tools, or refuse one that their format cannot express."""

import contextlib
from pathlib import Path
from typing import Literal, get_args

from jspec.common.errors import JspecError, require, unknown
from jspec.heads.eagle import default_taps
from jspec.heads.formats import FORMATS
from jspec.heads.formats.features import features_of, kind_of
from jspec.heads.formats.reading import EXPORT_MARK
from jspec.heads.head import Head
from jspec.models.outline import Outline
from jspec.models.weights import WEIGHTS_FILE, write_tensors
from jspec.storage.files import PathLike, write_json, write_text

FormatName = Literal["safeailab", "specforge", "speculators", "dflash", "mtp"]
_IN_NO_FORMAT = "norm_logits=False", "windows of several sizes", "RoPE on part of each head"


def export_head(head: Head, target: Outline, format: FormatName, out: PathLike) -> None:
    """Write a head for another tool, with a model card. A head that the format cannot express is refused.

    Args:
        head: The head.
        target: The model that it drafts for.
        format: "safeailab" for EAGLE's own code, "specforge" for SGLang, "speculators" for vLLM, "dflash" for a
            block head in z-lab's code and SGLang, or "mtp" for an MTP layer under the target's own tensor names.
        out: A new or empty folder.
    """
    if format not in get_args(FormatName):
        raise unknown("format", format, get_args(FormatName))
    head.check_fits(target)
    if obstacles := _obstacles(head, target, format):
        others = [name for name in get_args(FormatName) if not _obstacles(head, target, name)]
        way_out = f"Use the format {' or '.join(others)}." if others else "No other format can either."
        raise JspecError(f"The format {format} cannot express this head's {', '.join(obstacles)}. {way_out}")
    out = Path(out)
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} is not empty. Use a new folder.")
    config, tensors = FORMATS[format].write(head, target)
    dtype = next(tensor.dtype.name for name, tensor in tensors.items() if name.endswith("proj.weight"))
    try:
        write_tensors(out / WEIGHTS_FILE, tensors)
        write_text(out / "README.md", _model_card(head, target, format))
        write_json(out / "config.json", config | {"torch_dtype": dtype})
    except BaseException:
        for name in (WEIGHTS_FILE, "README.md"):  # The folder must be empty for the next try.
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
    if kind != "eagle1" and (is_count_wrong or list(head.taps) != sorted({*head.taps} & {*allowed})):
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
