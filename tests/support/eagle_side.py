"""Runs where SpecForge and EAGLE are installed. It loads one of jspec's exports, and saves its draft logits."""

import importlib.util
import json
import sys
import sysconfig
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

folder, format = Path(sys.argv[1]), sys.argv[2]
inputs = {name: torch.tensor(array) for name, array in np.load(folder / "inputs.npz").items()}
tokens, features = inputs["tokens"][None, 1:], inputs["features"][:, :-1]
weights = load_file(folder / "head/model.safetensors") | {"embed_tokens.weight": inputs["embedding"]}


def without_init(name):
    """Make a package's modules importable without its __init__, which imports what needs a GPU."""
    sys.modules[name] = package = ModuleType(name)
    package.__path__ = [str(Path(sysconfig.get_path("purelib"), *name.split(".")))]


def by_specforge():
    for name in ("specforge", "specforge.modeling", "specforge.modeling.draft"):
        without_init(name)
    module = importlib.import_module("specforge.modeling.draft.llama3_eagle")
    model = module.LlamaForCausalLMEagle3(LlamaConfig.from_pretrained(folder / "head")).float()
    model.load_state_dict(weights)
    hidden, cache, length = model.project_hidden_states(features), [[], []], tokens.shape[1]
    mask = torch.full((length, length), -1e30).triu(1)[None, None]
    for step in range(2):
        embedded = model.embed_input_ids(tokens.roll(-step, 1))
        hidden = model.backbone(embedded, hidden, cache, mask, torch.arange(length)[None])
        yield model.compute_logits(hidden)


def by_eagle():
    """The only release of EAGLE on PyPI has EAGLE-1 alone."""
    for name in ("eagle", "eagle.model"):
        without_init(name)
    config = json.loads((folder / "head/config.json").read_text())
    settings = SimpleNamespace(**{"pad_token_id": None, "pretraining_tp": 1} | config)
    model = importlib.import_module("eagle.model.cnets").Model(settings, bias=config["bias"]).eval()
    model.load_state_dict(weights)
    yield model(features, tokens) @ inputs["output_rows"].T


with torch.no_grad():
    np.save(folder / "logits.npy", torch.cat(list(by_specforge() if format == "specforge" else by_eagle())).numpy())
