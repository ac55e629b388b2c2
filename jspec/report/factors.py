"""What sets runs apart from each other. A *factor* is a setting that differs among them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from jspec.evaluation.results import Results
from jspec.storage.identity import digest, without

Factors = dict[str, Any]  # A factor that does not apply to a run, such as depth in plain decoding, is left out.

# The conditions of a comparison, as opposed to the methods compared. Runs are paired only under equal conditions.
CONDITIONS = (
    "target", "prompts", "temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "stop", "system",
    "thinking", "chat_template", "rope_scaling", "dtype", "logits_function", "batch_size", "device", "samples",
)  # fmt: skip
DEFAULT = "default"  # The value of an option that applies to a run, and was left unset.
SEEDS = ("seed", "head_seed")
_OF_PROMPTS = ("limit", "subset", "spread", "category", "column", "bad_rows")
_OF_METHODS = ("growth", "kernel", "adaptive", "speculate_up_to")
_TREE = ("depth", "width", "nodes")
_RESERVED = ("name", "run", "group", "category", "measure", "value", "low", "high", "runs", "lossless")  # Of tables.
_MOVE_WITH_TRAINING = ("target", "draft", "prompts")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def words(factors: Mapping[str, Any]) -> str:
    return ", ".join(
        str(value) if key in ("name", "drafter", "prompts") else f"{key} {value}" for key, value in factors.items()
    )


def factors_of(runs: Mapping[str, Results]) -> dict[str, Factors]:
    """Each run's cell, and whatever else differs among the runs. Seeds are not factors."""
    facts = {name: _facts(run) for name, run in runs.items()}
    for key, identified in (
        ("prompts", {name: _prompts(run) for name, run in runs.items()}),
        ("target", _targets(runs)),
    ):
        for name, label in _distinct(identified).items():
            facts[name][key] = label
    _name_drafts_by_weights(facts, runs)
    # Defaults that merely follow from other options are not factors.
    unset = {key for key in _TREE if not any(_flags(run).get(key, True) for run in runs.values())}
    if _follows(facts.values(), "chat_template", "target"):
        unset.add("chat_template")
    set_coupling = any(_flags(run).get("coupled") is not None for run in runs.values())
    if not set_coupling and _follows(facts.values(), "coupled", "drafter", "verifier", "temperature"):
        unset.add("coupled")
    taken = {*_RESERVED, *SEEDS, *(key for name, run in runs.items() for key in (*facts[name], *run.cell))}
    users = {name: run.factors_beside(taken) for name, run in runs.items()}
    facts = {name: own | users[name] for name, own in facts.items()}
    unset |= _explained_by([*dict.fromkeys(key for own in users.values() for key in own)], [*facts.values()])
    keys = dict.fromkeys(key for own in facts.values() for key in own if key not in unset)
    varied = [key for key in keys if len({own[key] for own in facts.values() if key in own}) > 1]
    found = {}
    for name, run in runs.items():
        own = facts[name]
        # A cell lists a method's option with no prefix, even where the facts need one.
        hidden = {*SEEDS, *_OF_PROMPTS, "prompts", *(key.partition(".")[2] for key in own if "." in key)}
        cell = {key: _hashable(value) for key, value in run.cell.items() if key not in hidden}
        # The manifest's values win: they have one type, and say which kind of head a cell ran.
        keys = dict.fromkeys(["name", "drafter", *varied, *cell, *users[name]])
        found[name] = {key: (cell | own)[key] for key in keys if key in cell or key in own}
    return _with_short_paths(found)


def _explained_by(users_keys: list[str], facts: list[Factors]) -> set[str]:
    """A user's number such as the training step stands for what changes with it, or each step would be a panel."""
    numbers = [{own.get(key) for own in facts if is_number(own.get(key))} for key in users_keys]
    if not any(len(values) > 1 for values in numbers):
        return set()
    causes = {key: [*users_keys, "drafter"] if key == "draft" else users_keys for key in _MOVE_WITH_TRAINING}
    return {key for key in _MOVE_WITH_TRAINING if _follows(facts, key, *causes[key])}


def _follows(facts: Iterable[Factors], key: str, *causes: str) -> bool:
    """Whether runs that agree in the `causes` always agree in `key`, which then says nothing more."""
    rows = {tuple(own.get(one) for one in (key, *causes)) for own in facts}
    return len(rows) == len({row[1:] for row in rows})


def _name_drafts_by_weights(facts: Mapping[str, Factors], runs: Mapping[str, Results]) -> None:
    """One head has one name, whether it was loaded from its folder, from a copy, or given as an object."""
    first: dict[Any, Any] = {}
    weights = {name: (facts[name]["drafter"], run.manifest["drafter"].get("weights")) for name, run in runs.items()}
    for name, own in facts.items():
        if own.get("draft", DEFAULT) != DEFAULT:
            first.setdefault(weights[name], own["draft"])
    for name, own in facts.items():
        if weights[name] in first and not runs[name].cell:  # A cell's `draft` is what its experiment calls it.
            own["draft"] = first[weights[name]]


def _flags(run: Results) -> Mapping[str, Any]:
    """A command's options. What a script noted in their place says nothing about the run."""
    options = run.manifest.get("options") or {}
    return options if run.server or options.keys() >= {"prompts", *_TREE} else {}


def _facts(run: Results) -> Factors:
    manifest, flags = run.manifest, _flags(run)
    stated = {**manifest["target"], **flags, **manifest["settings"], **manifest}
    found: Factors = {"drafter": manifest["drafter"]["name"]}
    conditions = {key: stated.get(key) for key in CONDITIONS}
    conditions["batch_size"] = manifest.get("engine", {}).get("batch_size")
    conditions["samples"] = manifest.get("samples") or 1
    conditions["chat_template"] = digest(manifest["target"].get("chat_template"))[:6]
    conditions["logits_function"] = (function := manifest.get("logits_function")) and _named(function)
    rows_interact = "smaller_batches" in manifest.get("engine", {})  # Only then does the manifest hold it.
    if manifest.get("replay") and not rows_interact:  # It has no speed for a batch to change.
        del conditions["batch_size"]
    if run.server:  # What a server does not tell is no factor, and so does not set it apart from a local run.
        conditions = without(conditions, "rope_scaling", "dtype", "batch_size", "device")
        found |= manifest["tree"] | manifest["drafter"]["options"]
    elif found["drafter"] != "none":
        found |= {"verifier": manifest["verifier"].get("name"), **manifest["tree"]}
        found |= {"coupled": found.get("coupled", False)} | {key: flags[key] for key in _OF_METHODS if key in flags}
        own = {kind: manifest[kind].get("options", {}) for kind in ("drafter", "verifier")}
        for kind, options in (own | {"growth": flags.get("growth_options", {})}).items():
            taken = {*found, *CONDITIONS, *SEEDS, "name"}
            found |= {f"{kind}.{key}" if key in taken else key: value for key, value in options.items()}
    if run.cell and PurePath(str(found.get("draft"))).parent.name == "heads":  # Its cell says how it was trained.
        found = {key: value for key, value in found.items() if key not in ("draft", "arch")}
    return {key: _hashable(value) for key, value in (found | conditions).items()}


def _named(function: Mapping[str, Any]) -> str:
    return f"{function['name']} ({digest(function)[:6]})"


def _hashable(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return DEFAULT if value is None else value
    return str(list(value) if isinstance(value, tuple) else value)


def _prompts(run: Results) -> tuple[str, str, str]:
    prompts = run.manifest["prompts"]
    return prompts["digest"], PurePath(str(_flags(run).get("prompts", "prompts"))).name, str(prompts["count"])


def _target(run: Results) -> tuple[str, str, str]:
    target = run.manifest["target"]
    name = target["name"].partition("@")[0]
    return digest([name, target.get("weights")]), name, str(target.get("revision"))[:7]


def _targets(runs: Mapping[str, Results]) -> dict[str, tuple[str, str, str]]:
    """A server's weights are unknown, so its target is taken to be that of the first local run with its name."""
    local = {name: _target(run) for name, run in runs.items() if not run.server}
    by_name = {PurePath(target[1]).name: target for target in reversed(local.values())}
    served = {name: _target(run) for name, run in runs.items() if run.server}
    return local | {name: by_name.get(PurePath(target[1]).name, target) for name, target in served.items()}


def _distinct(things: Mapping[str, tuple[str, str, str]]) -> dict[str, str]:
    """From each run's hash, name and detail, a label: the name, with the detail or hash if it is not unique."""
    by_hash = {hash: (name, detail) for hash, name, detail in reversed(list(things.values()))}
    labels = {}
    for hash, (name, detail) in by_hash.items():
        details = [other[1] for other in by_hash.values() if other[0] == name]
        labels[hash] = name if len(details) == 1 else f"{name} ({detail if details.count(detail) == 1 else hash[:6]})"
    return {run: labels[thing[0]] for run, thing in things.items()}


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
    """Each path, cut to the shortest ending that tells it from the others. Both halves of A+B are kept."""
    parts = {path: PurePath(path).parts if isinstance(path, str) and "+" not in path else (path,) for path in paths}
    found = {}
    for path, own in parts.items():
        others = [theirs for other, theirs in parts.items() if other != path]
        sizes = (size for size in range(1, len(own)) if all(own[-size:] != theirs[-size:] for theirs in others))
        size = next(sizes, None)
        found[path] = path if size is None else "/".join(own[-size:])
    return found
