"""The versions of training.json."""

from typing import Any

from jspec.storage.files import Format


def _store_defaults(header: dict[str, Any]) -> None:
    """Version 2 stores what unset options got. In version 1 those were constants, and a recipe left no name."""
    settings = header.get("settings", {})
    arch_options = settings.get("arch_options") or {}
    if settings.get("epochs") is not None:
        settings["steps"] = None

    is_adamw = settings.get("optimizer") == "adamw"
    # Warm starts have had rates of their own, and a longer warm-up, since they stored this key.
    has_own_rate = settings.pop("warm_start_rate", None) is not None
    is_block = "block_size" in arch_options or "block_size" in ((settings.get("head") or {}).get("options") or {})
    common = {
        "longest_row": 2048,
        "gentle_warm_start": has_own_rate,
        "least_warmup": 50 if has_own_rate and is_adamw and settings.get("learning_rate") is None else 0,
        "validation_tree": {"depth": min(4, settings["unroll"]) if is_block else 4},
        "follows_target": False,
    }
    plain = {"steps": 1000, "batch_tokens": 2048, "unroll": 3, "draft_vocab": 8192, "optimizer": "adamw"}
    # The recipe small left out the sampled vocabulary and the wired start where they did not fit.
    small = {"optimizer": "muon", "learning_rate": 5e-3, "sampled_vocab": settings.get("sampled_vocab") and 2048}
    wired = {"wired": True, "rope_theta": 1e9} if arch_options.get("wired") and arch_options.get("rope_theta") else {}
    large = {"unroll": 7, "draft_vocab": 32_000, "learning_rate": 5e-5, "row_length": 2048, "batch_tokens": 16_384}
    recipes: dict[str, Any] = {"plain": ({}, {}), "small": (small, wired), "large": (large, {})}
    defaults = {
        name: {"recipe": name, "options": plain | options, "arch_options": of_head, **common}
        for name, (options, of_head) in recipes.items()
    }
    header |= {"given": [], "defaults": defaults | {"auto": defaults["plain"]}}


FORMAT = Format(2, {1: _store_defaults})
