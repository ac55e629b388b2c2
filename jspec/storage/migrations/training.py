"""The versions of training.json, and of the checkpoints beside it."""

import shutil
from pathlib import Path
from typing import Any

from jspec.storage.files import Format
from jspec.storage.identity import NOT_RECORDED, label
from jspec.storage.migrations.identities import add_missing, upgrade_architecture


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
    header |= {"given": [], "defaults": defaults | {"auto": dict(defaults["plain"])}}


def _store_every_value(header: dict[str, Any]) -> None:
    """In version 3 the defaults are values of options, the settings have every key, and they name no folder."""
    settings = header.get("settings", {})
    constants = {"unroll_decay": 0.8, "anchors": 512, "weight_decay": 0.0, "lr_schedule": "cosine", "clip_norm": 1.0}
    constants |= {"betas": (0.9, 0.95), "validate_every": 200}
    add_missing(settings, **constants, samples_left_out=0, algorithms={"features": 1, "training": 1})
    if settings.get("init") or (settings.get("warm_start") and settings.get("arch") != "mtp"):
        header["given"], settings["warm_start"] = [*header.get("given", []), "init"], True
    unrecorded = "warm_start", "target_config", "head", "head_code", "loss_code", "library_objects"
    add_missing(settings, **dict.fromkeys(unrecorded, NOT_RECORDED))
    upgrade_architecture(settings["target_config"])
    if isinstance(settings["loss_code"], dict) and settings["loss_code"]["code"]:
        add_missing(settings["loss_code"], library_objects=NOT_RECORDED)
    # 6d2745a's scripts and experiments stored only those options of a head that were given.
    off = "own_lm_head", "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "wired"
    of_heads: dict[Any, Any] = {
        "eagle3": dict.fromkeys(off, False) | {"norm_logits": True, "layers": 1, "windows": []},
        "eagle1": {"bias": True, "layers": 1},
    }
    add_missing(settings.get("arch_options", {}), **of_heads.get(settings.get("arch"), {}))
    settings |= {name: label(settings[name]) for name in ("arch", "loss") if settings.get(name)}

    values = {}
    for defaults in header.get("defaults", {}).values():
        values = {f"validation_{name}": size for name, size in defaults.pop("validation_tree").items()}
        if not defaults.pop("gentle_warm_start"):  # A warm start had the rate of a new head.
            values["learning_rate"] = 1e-2 if settings.get("optimizer") == "muon" else 1.5e-3
        is_users = ":" in settings.get("arch", "")
        if is_users and settings["head"] == NOT_RECORDED:  # Only its own code knows its defaults.
            defaults["recorded_arch_options"] = settings["arch_options"]
        defaults["options"] = constants | values | defaults["options"]
    settings |= {name: value for name, value in values.items() if settings.get(name) is None}


def _note_uncorrected_sampling(header: dict[str, Any]) -> None:
    """Before version 4, each token of a sampled vocabulary counted only for itself."""
    for values in (header.get("settings", {}), *header.get("defaults", {}).values()):
        values["corrects_sampling"] = False


FORMAT = Format(4, {1: _store_defaults, 2: _store_every_value, 3: _note_uncorrected_sampling})


def join_checkpoint_parts(folder: Path) -> None:
    """Under a path with brackets, 6d2745a left each checkpoint's one part where orbax does not look for it."""
    for part in folder.glob("*/default/ocdbt.process_0"):
        if not (part.parent / "manifest.ocdbt").exists() and not part.with_name("ocdbt.process_1").exists():
            shutil.copytree(part, part.parent, dirs_exist_ok=True, copy_function=shutil.copyfile)
