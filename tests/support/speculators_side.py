"""Runs where the `speculators` package is installed. It loads jspec's exports, and saves heads of its own."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from speculators.models.eagle3 import Eagle3DraftModel
from transformers import AutoConfig

folder, target = Path(sys.argv[1]), sys.argv[2]
inputs = np.load(folder / "inputs.npz")


def save_logits(model, path):
    steps, tokens = [], torch.tensor(inputs["tokens"][None, 1:])
    model.lm_head.register_forward_hook(lambda module, args, logits: steps.append(logits[0].detach().numpy()))
    model.float()(torch.tensor(inputs["features"][:, :-1]), tokens, torch.zeros_like(tokens), ttt_steps=2)
    np.save(path, steps)


for name, options in json.loads((folder / "cases.json").read_text()).items():
    loaded = Eagle3DraftModel.from_pretrained(folder / "ours" / name)
    loaded.config.transformer_layer_config._attn_implementation = "eager"
    runnable = Eagle3DraftModel(loaded.config)
    runnable.load_state_dict(loaded.state_dict())
    save_logits(runnable, folder / "ours" / f"{name}.npy")

    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    layer = AutoConfig.for_model(
        "qwen3" if name == "qwen3" else "llama",
        **sizes,
        head_dim=16,
        vocab_size=24,
        num_hidden_layers=options.pop("layers", 1),
    )
    if windows := options.pop("windows", None):
        layer.layer_types, layer.sliding_window = ["sliding_attention"], windows[0]
    if name == "mrope":  # As its trainer leaves them for a Qwen3.5 target.
        layer.rope_parameters |= {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    ids = torch.arange(3, 23)
    own = Eagle3DraftModel.from_training_args(
        layer,
        torch.isin(torch.arange(24), ids),
        ids - torch.arange(20),
        **{"norm_before_residual": False} | options,
        draft_vocab_size=20,
        verifier_name_or_path=target,
        target_layer_ids=[1, 3, 6],
        draft_attn_impl="eager",
        ttt_steps=2,
    )
    for parameter in own.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    own.save_pretrained(folder / "theirs" / name)
    save_logits(own, folder / "theirs" / f"{name}.npy")
