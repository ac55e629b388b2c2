"""What sets runs apart from each other. A *factor* is a setting that differs among them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from jspec.evaluation.results import Results

Factors = dict[str, Any]  # A factor that does not apply to a run, such as depth in plain decoding, is left out.

# These say where methods are compared, and not which. Figures are never paired across them.
CONDITIONS = (
    "target", "prompts", "temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "stop", "system",
    "thinking", "chat_template", "rope_scaling", "dtype", "batch_size", "device",
)  # fmt: skip
SEEDS = ("seed", "head_seed")
_OF_PROMPTS = ("limit", "subset", "category", "column", "bad_rows")
_OF_METHODS = ("growth", "coupled", "kernel", "adaptive", "speculate_up_to")
_TREE = ("depth", "width", "nodes")


def words(factors: Mapping[str, Any]) -> str:
    return ", ".join(str(value) if key in ("name", "drafter") else f"{key} {value}" for key, value in factors.items())


def factors_of(runs: Mapping[str, Results]) -> dict[str, Factors]:
    """Each run's cell, and whatever else differs among the runs. Seeds are not factors."""
    facts = {name: _facts(run) for name, run in runs.items()}
    for name, label in _prompt_names(runs).items():
        facts[name]["prompts"] = label
    # A tree's size that nobody set only follows from the rest.
    given = [run.manifest.get("options") or dict.fromkeys(_TREE, True) for run in runs.values()]
    unset = {key for key in _TREE if not any(options.get(key) for options in given)}
    keys = dict.fromkeys(key for own in facts.values() for key in own if key not in unset)
    varied = [key for key in keys if len({own[key] for own in facts.values() if key in own}) > 1]
    found = {}
    for name, run in runs.items():
        cell = {
            key: _hashable(value) for key, value in run.cell.items() if key not in (*SEEDS, *_OF_PROMPTS, "prompts")
        }
        own = {key: facts[name][key] for key in ("drafter", *varied) if key in facts[name]}
        found[name] = {key: cell[key] for key in ("name",) if key in cell} | own | cell
        if cell.get("drafter") == "head":  # The manifest says which kind it was.
            found[name]["drafter"] = own["drafter"]
    return _with_short_paths(found)


def _facts(run: Results) -> Factors:
    manifest = run.manifest
    options, drafter, verifier = manifest.get("options") or {}, manifest["drafter"], manifest["verifier"]
    found = {"drafter": drafter["name"], **drafter.get("options", {})}
    if drafter["name"] != "none":
        found |= {"verifier": verifier.get("name"), **verifier.get("options", {}), "coupled": False, **manifest["tree"]}
        found |= {key: options.get(key) for key in _OF_METHODS if key in options} | options.get("growth_options", {})
    if run.cell and PurePath(str(found.get("draft"))).parent.name == "heads":  # Its cell says how it was trained.
        del found["draft"]
    stated = options | manifest["settings"] | {key: manifest[key] for key in ("dtype", "device")}
    found |= {key: stated.get(key) for key in CONDITIONS} | {"target": manifest["target"]["name"].partition("@")[0]}
    return {key: _hashable(value) for key, value in found.items() if value is not None}


def _hashable(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else str(list(value) if isinstance(value, tuple) else value)


def _prompt_names(runs: Mapping[str, Results]) -> dict[str, str]:
    """One name for each set of prompts, with its size or its hash if two sets would share the name."""
    sets: dict[str, tuple[str, int]] = {}
    for run in runs.values():
        given, prompts = (run.manifest.get("options") or {}).get("prompts", "prompts"), run.manifest["prompts"]
        sets.setdefault(prompts["digest"], (PurePath(given).name, prompts["count"]))
    names = {}
    for digest, (name, count) in sets.items():
        counts = [other[1] for other in sets.values() if other[0] == name]
        names[digest] = name if len(counts) == 1 else f"{name} ({count if counts.count(count) == 1 else digest[:6]})"
    return {name: names[run.manifest["prompts"]["digest"]] for name, run in runs.items()}


def _with_short_paths(factors: dict[str, Factors]) -> dict[str, Factors]:
    paths = defaultdict(set)
    for own in factors.values():
        for key in own.keys() & {"draft", "target", "init", "corpus", "drafter", "verifier", "growth", "arch", "loss"}:
            paths[key].add(own[key])
    short = {key: shortest_ends(values) for key, values in paths.items()}
    return {
        name: {key: short[key][value] if key in short else value for key, value in own.items()}
        for name, own in factors.items()
    }


def shortest_ends(paths: Iterable[Any]) -> dict[Any, Any]:
    """Each path's fewest last parts that no other has. Both halves of A+B are kept."""
    parts = {path: PurePath(path).parts if isinstance(path, str) and "+" not in path else (path,) for path in paths}
    found = {}
    for path, own in parts.items():
        others = [theirs for other, theirs in parts.items() if other != path]
        sizes = (size for size in range(1, len(own)) if all(own[-size:] != theirs[-size:] for theirs in others))
        size = next(sizes, None)
        found[path] = path if size is None else "/".join(own[-size:])
    return found
