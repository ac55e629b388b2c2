"""Runs where speculators, SpecForge and z-lab's DFlash are installed. It saves their logits for block heads."""

import importlib
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from safetensors.torch import load_file
from speculators import SpeculatorModel
from transformers import Qwen3Config

folder = Path(sys.argv[1])
inputs = {name: torch.tensor(array) for name, array in np.load(folder / "inputs.npz").items()}
features, root = inputs["features"][None], 7
length = features.shape[1]

for name in ("specforge", "specforge.modeling", "specforge.modeling.draft"):  # Their __init__ needs a GPU.
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__path__ = [str(Path(sysconfig.get_path("purelib"), *name.split(".")))]


def by_specforge_or_zlab(path):
    config = Qwen3Config.from_pretrained(path)
    config._attn_implementation = "eager"
    kind = config.architectures[0].removesuffix("DraftModel")
    module = importlib.import_module(
        "dflash.model" if "zlab" in path.name else f"specforge.modeling.draft.{kind.lower()}"
    )
    model = getattr(module, config.architectures[0])(config).float().eval()
    model.load_state_dict(load_file(path / "model.safetensors"))
    block = inputs["embedding"][[root] + [model.mask_token_id] * (model.block_size - 1)][None]
    positions = torch.arange(length + model.block_size)[None]
    logits = model(position_ids=positions, noise_embedding=block, target_hidden=features)[0] @ inputs["output_rows"].T
    return logits[1:] if kind == "DFlash" else logits + model.markov_head.compute_step_bias(torch.tensor([root]), None)


def by_speculators(path):
    loaded = SpeculatorModel.from_pretrained(path)
    loaded.config.transformer_layer_config._attn_implementation = "eager"
    model = type(loaded)(loaded.config).float().eval()
    model.load_state_dict(loaded.state_dict())
    tokens, padded = torch.full((1, length + 9), root), torch.nn.functional.pad(features, (0, 0, 0, 9))
    only_anchor = (torch.arange(length + 9) == length)[None].float()
    logits = model._backbone_forward(padded, tokens, only_anchor, padded[..., :32], 0 * tokens, max_anchors=1)[1][0]
    if not model.config.sample_from_anchor:
        return logits[1:]
    return logits + model.markov_head.block_bias(prev_token_ids=tokens[0, :1], hidden_states=None)


with torch.no_grad():
    for path in folder.glob("*-*"):
        compute = by_speculators if "speculators" in path.name else by_specforge_or_zlab
        np.save(path / "logits.npy", compute(path).numpy())
