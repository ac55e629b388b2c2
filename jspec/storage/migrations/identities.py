"""Steps for the parts that several kinds of header share. Each works in place, on a part of any older version."""

import re
from typing import Any

from jspec.storage.identity import NOT_RECORDED

_NAMES_OF_CLASSES = {
    "NoDrafter": "none", "NgramDrafter": "ngram", "ModelDrafter": "model", "Match": "match", "Rejection": "rejection",
    "Block": "block", "Typical": "typical", "Relaxed": "relaxed",
}  # fmt: skip
_NAMES_OF_HEADS = {"Eagle1": "eagle", "Eagle3": "eagle", "Mtp": "mtp"}


def add_missing(stored: dict[str, Any], **values: Any) -> None:
    for key, value in values.items():
        stored.setdefault(key, value)


def upgrade_target(target: dict[str, Any]) -> None:
    add_missing(target, config=NOT_RECORDED, end_tokens=NOT_RECORDED, tokenizer_steps=NOT_RECORDED)
    # 6d2745a misread targets that have these two facts. It stored neither, so its results with them are stale.
    corrections = target.pop("corrections", ())
    if "ends at the template's closing token" in corrections:
        target["template_adds_end_token"] = True
    if "keeps the first space of a continuation" in corrections:
        target["keeps_first_space"] = True
    upgrade_architecture(target["config"])


def upgrade_architecture(architecture: Any) -> None:
    if isinstance(architecture, dict):
        add_missing(architecture, own_parts=NOT_RECORDED)


def upgrade_settings(settings: dict[str, Any]) -> None:
    add_missing(settings, truncate=False)


def upgrade_method(described: dict[str, Any], target: dict[str, Any] | None = None) -> None:
    """For the `drafter` and the `verifier` of a run, or of a corpus that they wrote, with the identity `target`."""
    architecture = (target or {}).get("config")
    for method in _methods_in(described):
        add_missing(method, state=NOT_RECORDED, code=NOT_RECORDED)
        if method["code"]:
            add_missing(method, library_objects=NOT_RECORDED)
            if isinstance(architecture, dict):
                method["state"] = _without_old_layers(method["state"], architecture)
        if method.pop("corrections", None):  # Likewise for heads that have this one.
            method["layout_from_config"] = True
        _drop_path_of_corpus(method["state"])


def _without_old_layers(state: Any, architecture: dict[str, Any]) -> Any:
    """A user's method may hold the target, or layers that are not Llama's. Both had other classes and attributes, so
    their hashes cannot be made again. Its code and its weights still count.
    """
    has_other_layers = architecture.get("layer_plans") is not None
    if isinstance(state, list):
        return NOT_RECORDED if NOT_RECORDED in (_without_old_layers(one, architecture) for one in state) else state
    if isinstance(state, str):  # A long list is stored as its hash.
        return NOT_RECORDED if has_other_layers and re.fullmatch("[0-9a-f]{16}", state) else state
    if not isinstance(state, dict):
        return state
    if state.keys() == {"class", "attributes"}:  # A Flax module.
        return NOT_RECORDED if has_other_layers or state["class"] == architecture.get("family") else state
    return {key: _without_old_layers(part, architecture) for key, part in state.items()}


def _drop_path_of_corpus(state: Any) -> None:
    if isinstance(state, dict):
        if state.get("class") == "NgramDrafter":
            state.pop("corpus", None)
        for part in state.values():
            _drop_path_of_corpus(part)


def rename_methods(described: dict[str, Any]) -> None:
    """The releases named an object by its class, and called a user's verifier lossless unless it said otherwise."""
    for method in _methods_in(described):
        if not method.get("source") and method.get("name", "").isidentifier():
            method["name"] = built_in_name(method["name"], method.get("state"))
    verifier = described.get("verifier", {})
    if verifier.get("lossless") and verifier.get("name") not in ("match", "rejection", "block"):
        del verifier["lossless"]


def built_in_name(stored: str, state: dict[str, Any] | None = None) -> str:
    """The name of a method that was stored under its class's. That of a merge or a block head needs its `state`."""
    state = state or {}
    if stored == "MergedDrafter" and "first" in state:
        return "+".join(built_in_name(state[part]["class"], state[part]) for part in ("first", "second"))
    if stored == "EagleDrafter":
        return _NAMES_OF_HEADS.get(state.get("head", {}).get("class", "Eagle3"), "head")
    if stored == "BlockDrafter" and "head" in state:
        return "dspark" if state["head"]["options"].get("markov_rank") else "dflash"
    return _NAMES_OF_CLASSES.get(stored, stored)


def _methods_in(described: dict[str, Any]) -> list[dict[str, Any]]:
    return [described[kind] for kind in ("drafter", "verifier") if kind in described]
