"""Hidden states from transformers' own model, in PyTorch."""

import functools
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jspec.common.console import say
from jspec.common.errors import JspecError, require
from jspec.core.protocols import Taps
from jspec.core.settings import Settings
from jspec.hidden_states.outside import OutsideSource, ended
from jspec.hidden_states.source import TokenIds
from jspec.models.foreign import own_module
from jspec.models.hub import cause_of
from jspec.models.outline import Outline


class TransformersSource(OutsideSource):
    """The model is loaded when it is first needed, so a finished recording never loads it."""

    kind = "transformers"

    def __init__(self, target: Outline, layers: Taps):
        super().__init__(target, layers)
        require(importlib.util.find_spec("torch"), "hidden_states 'transformers' needs jspec's `torch` extra.")

    def streams(self, samples: Sequence[TokenIds]) -> Iterator[np.ndarray]:
        return (self._run(ids, logits_to_keep=1)[0] for ids in samples)

    def replies(self, prompts: Sequence[tuple[list[int], Settings]]) -> Iterator[list[int]]:
        for prompt, settings in prompts:
            ends = list(settings.end_tokens or ()) or None
            tokens = self._model.generate(
                self._tensor(prompt), attention_mask=self._tensor([1] * len(prompt)), do_sample=False,
                max_new_tokens=settings.max_new_tokens, eos_token_id=ends, pad_token_id=0,
            )  # fmt: skip
            yield ended(tokens[0, len(prompt) :].tolist(), settings) or []

    def check_logits(self, ids: TokenIds) -> None:
        stream, theirs = self._run(ids[:128])
        error = np.linalg.norm(np.stack([*self.logits(stream)]) - theirs) / np.linalg.norm(theirs)
        require(
            error < (1e-3 if self.target.dtype == np.float32 else 3e-2),
            f"From the last hidden state of {self.target.origin.name}, jspec's logits differ from transformers' by "
            f"{error:.1%}. Its weights were changed in memory, or jspec misreads its final norm or output layer.",
        )

    def _run(self, ids: TokenIds, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        """The residual stream and the logits. transformers' own last hidden state would be after the final norm."""
        import torch

        def keep(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            states.append(
                (arguments[0] if arguments else named["hidden_states"])[0].to("cpu", torch.float32, copy=True)
            )

        states: list[Any] = []
        hooks = [self._readers[layer].register_forward_pre_hook(keep, with_kwargs=True) for layer in self.layers]
        try:
            with torch.inference_mode():
                logits = self._model(self._tensor(ids), use_cache=False, **options).logits[0]
        finally:
            for hook in hooks:
                hook.remove()
        return self.checked(torch.stack(states, 1).numpy(), len(ids), "transformers"), logits.float().cpu().numpy()

    def _tensor(self, ids: TokenIds) -> Any:
        import torch

        return torch.tensor([np.asarray(ids).tolist()], device=self._model.device)

    @functools.cached_property
    def _readers(self) -> list[Any]:
        """The module that each tap enters: the layers, and then the final norm."""
        for module in self._model.modules():
            parts = {own_module(name) or name: part for name, part in module.named_children()}
            layers = parts.get("layers", parts.get("h", ()))  # The second is GPT-2's name.
            if {"embed_tokens", "norm"} <= parts.keys() and len(layers) == len(self.target.layers):
                return [*layers, parts["norm"]]
        raise JspecError(f"jspec cannot find the layers and the final norm of {type(self._model).__name__}.")

    @functools.cached_property
    def _model(self) -> Any:
        import torch
        import transformers

        origin, device = self.target.origin, "cuda" if torch.cuda.is_available() else "cpu"
        say(f"Loading {origin.name} with transformers, on the device {device}.")
        try:
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                origin.bare_name if origin.revision else origin.folder, revision=origin.revision,
                dtype=self.target.dtype.name, trust_remote_code=False, weights_only=True, output_loading_info=True,
            )  # fmt: skip
        except Exception as error:  # It raises many unrelated types, and names any package that it lacks.
            raise JspecError(f"transformers cannot load {origin.name} ({cause_of(error)}).") from None
        missing = sorted(report["missing_keys"])  # transformers would fill them with random numbers.
        require(not missing, f"{origin.name} lacks tensors: {', '.join(missing[:4])}.")
        limit = model.config.get_text_config().max_position_embeddings
        require(limit >= self.target.max_positions, "hidden_states 'transformers' takes no rope_scaling.")
        model.generation_config = transformers.GenerationConfig()  # The model's own may ask for penalties.
        return model.to(device)
