"""What a model's generation_config.json asks for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jspec.storage.files import read_json

# Settings of transformers that change the text and that jspec does not have, with the value that turns each off.
_UNSUPPORTED: dict[str, Any] = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1}
_UNSUPPORTED |= {"no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "encoder_repetition_penalty": 1}
_UNSUPPORTED |= dict.fromkeys(("presence_penalty", "frequency_penalty", "penalty_alpha"), 0)
_UNSUPPORTED |= {name: [] for name in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")}
_UNSUPPORTED |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"))
_OFF = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return {key: value for key, value in read_json(path).items() if value is not None} if path.exists() else {}


def requested_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Settings` that the file sets. As in transformers, only `do_sample` turns sampling on."""
    sampling = {"temperature": 1.0} | {key: config[key] for key in _OFF if key in config}
    found = sampling if config.get("do_sample") else {"repetition_penalty": config.get("repetition_penalty", 1)}
    found = {key: max(value, 0) for key, value in found.items() if max(value, 0) != _OFF[key]}
    if stop := config.get("stop_strings"):
        found["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
    return found


def unsupported_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key, off in _UNSUPPORTED.items() if config.get(key, off) != off}
