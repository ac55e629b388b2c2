"""The versions of run.json, summary.json and the other headers of results."""

from typing import Any

from jspec.storage.files import Format
from jspec.storage.identity import NOT_RECORDED, by_content
from jspec.storage.migrations.identities import (
    add_missing,
    rename_methods,
    upgrade_method,
    upgrade_settings,
    upgrade_target,
)


def _to_version_2(header: dict[str, Any]) -> None:
    """In version 1 the depth was 4 for every drafter, `match` did not couple unless it was asked to, and `limit` spread
    its prompts over the categories.
    """
    if "settings" in header:  # A run or an experiment, which may yet go on. Options that are unset take these.
        header["defaults"] = {"depth": 4, "coupled": False, "spread": True}
        rename_methods(header["settings"])
    if manifest := header.get("manifest"):
        rename_methods(manifest)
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


def _to_version_3(header: dict[str, Any]) -> None:
    """An identity held the names and paths of its inputs, and a summary had a second table of a round's stages."""
    if "tree" in header.get("settings", {}):  # A run, and not an experiment.
        _complete(header["settings"])
        header["settings"] = by_content(header["settings"])
    if "tree" in header.get("manifest", {}):
        _complete(header["manifest"])
        coarse_stages = header.pop("round_seconds", None)
        header["stage_seconds"] = header.get("stage_seconds") or coarse_stages


def _complete(run: dict[str, Any]) -> None:
    upgrade_method(run, run.get("target"))
    upgrade_target(run.get("target", {}))
    upgrade_settings(run.get("settings", {}))
    add_missing(run, control_flow=NOT_RECORDED, algorithms={"sampling": 1, "decoding": 1})
    add_missing(run, jax_threefry_partitionable=True, repeats=1, likelihood=False, diagnose="causes")
    if (run.get("scorer") or {}).get("code"):
        add_missing(run["scorer"], library_objects=NOT_RECORDED)


def kept_defaults(header: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """The defaults that a run or an experiment was begun with, for those of a command's `options` that are unset."""
    is_unset = {
        "depth": options["depth"] is None and options["drafter"] != "none" and "paths" not in options["growth_options"],
        "coupled": options["coupled"] is None,
        "spread": options["limit"] is not None,
    }
    return {name: value for name, value in header.get("defaults", {}).items() if is_unset[name]}


FORMAT = Format(3, {1: _to_version_2, 2: _to_version_3})
