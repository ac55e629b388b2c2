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
from speculators.losses import resolve_loss_config
from transformers import Qwen3Config

folder = Path(sys.argv[1])
inputs = {name: torch.tensor(array) for name, array in np.load(folder / "inputs.npz").items()}
features, root = inputs["features"][None], 7
length = features.shape[1]

for name in ("specforge", "specforge.modeling", "specforge.modeling.draft"):  # Their __init__ needs a GPU.
    sys.modules[name] = ModuleType(name)
    sys.modules[name].__path__ = [str(Path(sysconfig.get_path("purelib"), *name.split(".")))]


def spread(columns, log_probs):
    return torch.full((len(columns), len(inputs["embedding"])), -torch.inf).scatter(1, columns, log_probs)


def by_specforge_or_zlab(path):
    config = Qwen3Config.from_pretrained(path)
    config._attn_implementation = "eager"
    kind = config.architectures[0].removesuffix("DraftModel")
    module = importlib.import_module(
        "dflash.model" if "zlab" in path.name else f"specforge.modeling.draft.{kind.lower()}"
    )
    model = getattr(module, config.architectures[0])(config).float().eval()
    if kind == "DFlash2":  # Only this renames the selector's tables.
        model = type(model).from_pretrained(path, dtype=torch.float32).eval()
    else:
        model.load_state_dict(load_file(path / "model.safetensors"))
    block = inputs["embedding"][[root] + [model.mask_token_id] * (model.block_size - 1)][None]
    block = block * config.dflash_config.get("input_embedding_scale", 1)
    positions = torch.arange(length + model.block_size)[None]
    hidden = model(position_ids=positions, noise_embedding=block, target_hidden=features)
    if kind == "DFlash2":
        roots, rows = torch.tensor([root]), inputs["output_rows"]
        _, columns, probs = model.propose(
            hidden[0, 1:, None], roots.repeat(len(block[0]) - 1), lambda x: x @ rows.T, 1.0
        )
        return spread(columns[:, 0], probs[:, 0].log())
    logits = hidden[0] @ inputs["output_rows"].T
    return logits[1:] if kind == "DFlash" else logits + model.markov_head.compute_step_bias(torch.tensor([root]), None)


def summed_loss(model):
    """Of DFlash2 with the hybrid LK loss, over the blocks of a reply from token 2 on. Padding lets the last ones in."""
    model.verifier_norm, padding = torch.nn.Identity(), model.block_size + 1
    model.verifier_lm_head.weight.data = inputs["output_rows"]
    taps, last = (torch.nn.functional.pad(inputs[name], (0, 0, 0, padding))[None] for name in ("features", "last"))
    tokens, places = torch.nn.functional.pad(inputs["tokens"], (0, padding))[None], torch.arange(length + padding)[None]
    arguments = taps, tokens, ((places >= 2) & (places < length)).float(), last, 0 * tokens
    labels = model._backbone_forward(*arguments, max_anchors=length)[3].sum()
    options = {
        "loss_config": resolve_loss_config("lk_hybrid", "eager"),
        "tv_loss_fn": resolve_loss_config("tv", "eager")["tv"][0],
    }
    return (labels * model(*arguments, gamma=2.0, max_anchors=length, **options)[1]).numpy()


def by_speculators(path):
    loaded = SpeculatorModel.from_pretrained(path)
    loaded.config.transformer_layer_config._attn_implementation = "eager"
    model = type(loaded)(loaded.config).float().eval()
    model.load_state_dict(loaded.state_dict())
    tokens, padded = torch.full((1, length + 9), root), torch.nn.functional.pad(features, (0, 0, 0, 9))
    only_anchor = (torch.arange(length + 9) == length)[None].float()
    hidden, [logits], *_ = model._backbone_forward(
        padded, tokens, only_anchor, padded[..., :32], 0 * tokens, max_anchors=1
    )
    if "dflash2" in path.name:
        np.save(path / "loss.npy", summed_loss(model))
        columns, scores = model.candidate_selector.select(logits, hidden[0], tokens[0, : len(logits)])
        return spread(columns, scores.log_softmax(-1))[1:]
    if not model.config.sample_from_anchor:
        return logits[1:]
    return logits + model.markov_head.block_bias(prev_token_ids=tokens[0, :1], hidden_states=None)


with torch.no_grad():
    for path in folder.glob("*-*"):
        compute = by_speculators if "speculators" in path.name else by_specforge_or_zlab
        np.save(path / "logits.npy", compute(path).numpy())
