"""An MTP layer under the names that its target's checkpoint gives it, beside that checkpoint's config."""

from typing import Any

import numpy as np

from jspec.heads.formats.reading import Config, HeadDescription, HeadFiles
from jspec.heads.formats.writing import Export, head_tensors
from jspec.heads.mtp import MtpConfig, tensors_in_checkpoint
from jspec.models.checkpoint import shapes_of
from jspec.models.config import complete_config
from jspec.models.expert_tensors import apart
from jspec.models.family_table import FAMILIES
from jspec.models.outline import Outline
from jspec.models.quantisation import widened
from jspec.storage.files import read_json

READERS = "whatever reads the target's own MTP tensors"
LACKS = {"mtp": ""}
_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def recognises(config: Config) -> bool:
    has_some = any(config.get("text_config", config).get(key) for key in _COUNT_KEYS)
    return has_some and config.get("model_type") in FAMILIES and "draft_vocab_size" not in config


def read(files: HeadFiles) -> HeadDescription:
    model = shapes_of(complete_config(files.config, str(files.folder)), "float32")
    names = {name: own for name in files.shapes if model.mtp and (own := model.mtp.own_name(name))}
    options = {"convention": files.config.get("mtp_convention", MtpConfig.convention)}
    return HeadDescription("mtp", options, model.layer_config, names, target_layers=len(model.layers))


def write(head: Any, target: Outline) -> Export:
    layout, stored = target.mtp, tensors_in_checkpoint(target)
    assert layout is not None
    tensors = {layout.stored_name(name): tensor for name, tensor in head_tensors(head).items()}
    if not any(name.endswith("experts.down_proj") for name in stored):
        tensors = apart(tensors)
    for name, table in zip(layout.copies, (target.embed_tokens, target.output_head), strict=False):
        if layout.prefix + name in stored:
            tensors[layout.prefix + name] = np.asarray(table.weight[...])
    config = read_json(target.origin.folder / "config.json")
    unused = {name: tensor for name, tensor in stored.items() if layout.is_unused(name)}
    tensors |= {name: tensor.read() for name, tensor in widened(unused, config, target.origin.name).items()}
    config.pop("quantization_config", None)  # These tensors are widened.
    config.get("text_config", config)[layout.count_key] = 1
    return config | {"mtp_convention": head.config.convention}, tensors
