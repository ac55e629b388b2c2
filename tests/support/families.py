"""A tiny checkpoint of each family with experts, windows or recurrent layers, and transformers' model of it."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

import jspec
from jspec.evaluation.toy import TOY_FAMILIES
from tests.support.models import randomise_vectors, write_model, write_tokenizer
from tests.support.paths import edit_json

_FOLDER = tempfile.TemporaryDirectory(prefix="jspec-families-")
_COMMON = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
_LATENT = {"num_key_value_heads": 4}
_MORE = {
    "deepseek_v3": {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}, **_LATENT},
    "glm4_moe_lite": {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, **_LATENT},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3_moe": {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_double_wide_mlp": True}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"swiglu_limit": 1.5},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
    "granitemoe": {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
}
_VISION = {
    "qwen3_5": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1},
}
NAMES = [*(name for name in TOY_FAMILIES if name != "llama"), "qwen2", *_VISION]

# From the loaders of vLLM and SGLang: the prefix, that of the decoder layer, and the two norms, fc and the last norm.
MTP_NAMES = {
    "qwen3_5": ("mtp.", "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    "mimo": ("model.mtp_layers.0.", "", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"),
    "glm4_moe": ("model.layers.3.", "", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
}
MTP_NAMES["qwen3_5_moe_text"] = MTP_NAMES["qwen3_5"]
MTP_NAMES |= dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), MTP_NAMES["glm4_moe"])


@functools.cache
def family(name, layers=3):
    """The folder, whose files must not be changed, and transformers' model. With MTP tensors, that has `mtp`.

    Two `layers` are enough for one of each kind.
    """
    folder, text = Path(tempfile.mkdtemp(dir=_FOLDER.name)), f"{name}_text" if name in _VISION else name
    options = _COMMON | TOY_FAMILIES.get(text, {}) | _MORE.get(text, {}) | {"num_hidden_layers": layers}
    if "layer_types" in options:
        options["layer_types"] = options["layer_types"][:layers]
    model = write_model(folder, text.replace("mimo", "qwen2"), **options)
    if name in _VISION:
        parts = {"text_config": model.config.to_dict(), "vision_config": _VISION[name]}
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(name, **parts))
        randomise_vectors(model).eval().save_pretrained(folder)
    write_tokenizer(folder)
    if name == "mimo":
        edit_json(folder / "config.json", model_type="mimo", num_nextn_predict_layers=1)
    if name in MTP_NAMES:
        vars(model)["mtp"] = _add_mtp(folder, model, name)
    return folder, model


@functools.cache
def target_of(name, **size):
    return jspec.load_target(family(name, **size)[0], dtype="float32")


def _add_mtp(folder, model, name):
    """transformers' own MTP module, over a layer of the family's kind, stored with each expert apart."""
    decoder, config = model.get_decoder(), model.config.get_text_config()
    kinds = type(decoder.layers[1]), type(decoder.norm)
    module = transformers.modeling_layers.MtpLayer(config, *kinds, layer_idx=1).eval()
    for tensor in module.state_dict().values():
        tensor.copy_(0.2 * torch.randn_like(tensor) + (tensor if tensor.ndim == 1 else 0))
    prefix, inside, *own = MTP_NAMES[name]
    names = dict(zip(("enorm", "hnorm", "eh_proj", "post_norm"), (f"{one}." for one in own), strict=True))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for key, tensor in module.state_dict().items():
        part, _, rest = key.partition(".")
        key = prefix + names.get(part, inside) + rest
        if tensor.ndim < 3:
            tensors[key] = tensor
            continue
        stem, _, whole = key.rpartition(".")
        halves = ("gate", "up") if whole == "gate_up_proj" else ("down",)
        for expert, matrix in enumerate(tensor):
            for half, rows in zip(halves, matrix.chunk(len(halves)), strict=True):
                tensors[f"{stem}.{expert}.{half}_proj.weight"] = rows.clone()
    if name == "glm4_moe":
        tensors[prefix + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[prefix + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return module


def logits_of(model, rows):
    """transformers' logits at every token of each row, from nothing."""
    padded = [[*row, *[0] * (max(map(len, rows)) - len(row))] for row in rows]
    with torch.no_grad():
        logits = model(torch.tensor(padded), use_cache=False).logits.numpy()
    return [own[: len(row)] for own, row in zip(logits, rows, strict=True)]


def assert_greedy(model, samples):
    """Each new token is the one that transformers finds likeliest."""
    found = logits_of(model, [sample.prompt_ids + sample.token_ids[:-1] for sample in samples])
    for sample, logits in zip(samples, found, strict=True):
        np.testing.assert_array_equal(sample.token_ids, logits[len(sample.prompt_ids) - 1 :].argmax(axis=-1))
