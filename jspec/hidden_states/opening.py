"""From options to a source of hidden states."""

from pathlib import Path

from jspec.common.errors import JspecError, require
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.outside import OutsideSource
from jspec.hidden_states.transformers_model import TransformersSource
from jspec.hidden_states.vllm_files import StoredSource
from jspec.hidden_states.vllm_server import ServerSource
from jspec.models.outline import Outline
from jspec.models.target import Target


def open_source(config: HiddenStatesConfig, target: Target, taps: Taps) -> OutsideSource:
    """Go on with the source's `target`, whose identity needs no download of its layers."""
    if not isinstance(target, Outline) or target.origin.folder == Path():
        raise JspecError("hidden_states needs a target from `load_target`.")
    target.check_taps(taps)
    target = target.run_elsewhere()
    layers = _layers(config, target, taps)
    if config.hidden_states == "transformers":
        return TransformersSource(target, layers)
    folder = Path(config.hidden_states_folder or str(config.hidden_states)).expanduser()
    if config.is_url:
        require(folder.is_dir(), f"hidden_states_folder must be a folder, and {folder} is not one.")
        return ServerSource(target, layers, config, folder)
    require(folder.is_dir(), f"hidden_states must be a folder, a URL or 'transformers', and {folder} is none of them.")
    return StoredSource(target, layers, folder)


def _layers(config: HiddenStatesConfig, target: Outline, taps: Taps) -> Taps:
    """As vLLM writes them, which is in rising order and once each."""
    last = len(target.layers)
    needed = sorted({*taps, last} - {FINAL_TAP})
    layers = sorted({*(config.hidden_states_layers or needed)})
    require(
        {*needed} <= {*layers} <= {*range(last + 1)},
        f"hidden_states_layers must be from 0 to {last}, and hold {needed}: the head's taps and the last layer's "
        f"output. They are {layers}. Extract those layers, or change the head's taps.",
    )
    return tuple(layers)
