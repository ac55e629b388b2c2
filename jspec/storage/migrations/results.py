"""The versions of run.json, summary.json and the other headers of results."""

from typing import Any

from jspec.storage.files import Format

_NAMES_OF_CLASSES = {
    "NoDrafter": "none", "NgramDrafter": "ngram", "ModelDrafter": "model", "Match": "match", "Rejection": "rejection",
    "Block": "block", "Typical": "typical", "Relaxed": "relaxed",
}  # fmt: skip
_NAMES_OF_HEADS = {"Eagle1": "eagle", "Eagle3": "eagle", "Mtp": "mtp"}


def _to_version_2(header: dict[str, Any]) -> None:
    """In version 1 the depth was 4 for every drafter, `match` did not couple unless it was asked to, and `limit` spread
    its prompts over the categories.
    """
    if "settings" in header:  # A run or an experiment, which may yet go on. Options that are unset take these.
        header["defaults"] = {"depth": 4, "coupled": False, "spread": True}
        upgrade_method(header["settings"])
    if manifest := header.get("manifest"):
        upgrade_method(manifest)
        if "verifier" in manifest:
            header["lossless"] = manifest["verifier"].setdefault("lossless", None)
        _state_defaults(manifest)


def _state_defaults(manifest: dict[str, Any]) -> None:
    options = manifest.get("options")
    if not isinstance(options, dict) or not options.keys() >= {"prompts", "drafter", "depth", "limit"}:
        return  # A script's own notes, and not a command's options.
    options.setdefault("coupled", False)
    options["spread"] = options["limit"] is not None
    if options["depth"] is None and options["drafter"] != "none":
        options["depth"] = manifest["tree"]["depth"]


def upgrade_method(described: dict[str, Any]) -> None:
    """Version 1 named an object by its class, and called a user's verifier lossless unless it said otherwise."""
    for method in (described[kind] for kind in ("drafter", "verifier") if kind in described):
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


FORMAT = Format(2, {1: _to_version_2})
