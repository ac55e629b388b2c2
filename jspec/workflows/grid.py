"""Read an experiment file, and expand its lists into cells."""

import functools
import glob
import itertools
import math
import typing
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jspec.build import find_verifier
from jspec.common.errors import JspecError, require, unknown
from jspec.common.option_groups import flat_fields, from_flat
from jspec.core.plugins import Factory
from jspec.core.protocols import verifier_flag
from jspec.models.hub import DEFAULT_TARGET
from jspec.training.config import TrainConfig
from jspec.workflows.bench import BenchOptions
from jspec.workflows.corpus_options import CorpusOptions
from jspec.workflows.options import METHODS
from jspec.workflows.toml_file import read_toml

MAX_CELLS = 5000
_TOO_MANY = f"The experiment has more than {MAX_CELLS:,} cells. Shorten its lists, or split it into several files."
NAME = "name"  # The key of a [[bench]] table that names its cells.
_STAGES = ("corpus", "train", "bench")
_PATH_KEYS = (
    "target",
    "draft",
    "prompts",
    "validation_prompts",
    "chat_template",
    "init",
    "drafter",
    "verifier",
    "arch",
    "loss",
    "corpus",
    "growth",
    "scorer",
)

Point = dict[str, Any]  # One value for each key. A method's own options have dotted keys.
T = TypeVar("T")
_fields_of = functools.cache(flat_fields)


@dataclass(frozen=True)
class Experiment:
    corpus: Point | None
    heads: list[Point]
    cells: list[Point]


def read_experiment(path: Path) -> Experiment:
    require(path.is_file(), f"There is no experiment file {path}.")
    document = read_toml(path)
    try:
        return _expand(document, path.parent)
    except JspecError as error:
        raise JspecError(f"{path}: {error}") from None


def within_limit(cells: Iterable[T]) -> list[T]:
    """Stops reading at the first cell too many."""
    found = list(itertools.islice(cells, MAX_CELLS + 1))
    require(len(found) <= MAX_CELLS, _TOO_MANY)
    return found


def _expand(document: dict[str, Any], base: Path) -> Experiment:
    shared = {key: value for key, value in document.items() if key not in _STAGES}
    _check_keys(shared, BenchOptions, "key", also=_STAGES)

    @functools.cache  # For this reading only, since a user may edit a method's file before the next.
    def options_taken(find: Callable[[str], Factory], name: str) -> Mapping[str, Any]:
        return typing.get_type_hints(find(name).config_type)

    def stage(name: str, cls: type, inherited: Mapping[str, Any]) -> Iterator[Point]:
        tables = document.get(name, [{}] if name == "bench" else [])
        for table in tables if isinstance(tables, list) else [tables]:
            require(isinstance(table, dict), f"{name} must be a table, written [{name}] or [[{name}]].")
            _check_keys(table, cls, f"key in [{name}]", also=(NAME,) if cls is BenchOptions else ())
            named = {NAME: table.pop(NAME)} if NAME in table else {}
            require(all(isinstance(one, str) and one.strip() for one in named.values()), "name must be some text.")
            points = _points(_flatten(inherited) | _flatten(table), cls, base, options_taken)
            yield from (named | point for point in points)

    stages = stage("corpus", CorpusOptions, {}), stage("train", TrainConfig, {}), stage("bench", BenchOptions, shared)
    corpora, heads, cells = (_distinct(within_limit(points)) for points in stages)
    require(len(corpora) <= 1, "An experiment has one corpus, so [corpus] takes no lists.")
    require(corpora or not heads, "[train] needs a [corpus] to train on.")
    return Experiment(corpora[0] if corpora else None, heads, cells)


def _distinct(points: Iterable[Point]) -> list[Point]:
    found: dict[Hashable, Point] = {}
    for point in points:
        found.setdefault(_frozen(point), point)
    return list(found.values())


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _check_keys(table: Mapping[str, Any], cls: type, what: str, also: tuple[str, ...] = ()) -> None:
    known = [*_fields_of(cls), *also]
    for key in table:
        if key not in known:
            raise unknown(what, key, known)
        require(key not in METHODS or isinstance(table[key], dict), f"{key} must be a table: {key}.NAME = value.")


def _flatten(table: Mapping[str, Any]) -> Point:
    own = {f"{key}.{name}": value for key in METHODS for name, value in table.get(key, {}).items()}
    return {key: value for key, value in table.items() if key not in METHODS} | own


def _points(table: Point, cls: type, base: Path, options_taken: Callable[..., Mapping[str, Any]]) -> Iterator[Point]:
    """Every combination. An option is dropped for methods that lack it, but some method must have it."""

    @functools.cache
    def choices(key: str, hint: Any) -> list[Any]:
        value = table[key]
        require(value != [], f"{key} is an empty list.")
        takes_list = any(typing.get_origin(kind) in (tuple, list) for kind in (hint, *typing.get_args(hint)))
        swept = isinstance(value, list) and (not takes_list or all(isinstance(item, list) for item in value))
        return [
            _beside(base, item) if key.split(".")[-1] in _PATH_KEYS else item for item in (value if swept else [value])
        ]

    def product(hints: Mapping[str, Any]) -> Iterator[Point]:
        lists = {key: choices(key, hints[key]) for key in table if key in hints}
        require(math.prod(map(len, lists.values())) <= MAX_CELLS, _TOO_MANY)
        return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))

    offered: set[str] = set()
    fields = _fields_of(cls)
    for point in product({name: hint for name, (hint, _) in fields.items()}):
        hints: dict[str, Any] = {}
        if cls is BenchOptions:
            target = str(point.get("target", DEFAULT_TARGET))
            point["drafter"] = BenchOptions.drafter_for(point.get("drafter", "auto"), target, point.get("draft"))
        for options, (kind, find) in METHODS.items():
            if options in fields and (name := point.get(kind, fields[kind][1])):
                hints |= {f"{options}.{option}": hint for option, hint in options_taken(find, str(name)).items()}
        unused = [] if "drafter_options.draft" in hints else ["draft"]
        if point.get("drafter") == "none":
            unused += ["depth", "width", "nodes", "growth", "coupled", "adaptive", "speculate_up_to"]
        if cls is BenchOptions and not verifier_flag(find_verifier(point.get("verifier", "match")).build, "same_text"):
            unused += ["coupled"]
        kept = {key: value for key, value in point.items() if key not in unused}
        offered |= {*hints, *kept}
        yield from (kept | own for own in product(hints))
    for key in table.keys() - offered:
        require("." in key, f"{key} is set, but no drafter beside it takes it.")
        raise unknown("option", key, (name for name in offered if "." in name))


def _beside(base: Path, value: Any) -> Any:
    """A path is taken from the experiment file's folder if it is there, else as it stands."""
    if not isinstance(value, str) or value in ("none", "builtin", "spec-bench"):
        return value
    path = value.rpartition(":")[0] if ".py:" in value else value
    is_name = (
        value.replace("+", "").isidentifier()
        and not (base / path / "config.json").exists()
        and not (base / path).is_file()
    )
    is_there = (base / path).exists() or glob.glob(path, root_dir=base, recursive=True)
    return str(base / value) if not is_name and is_there else value


def options_of(point: Point, cls: type) -> Any:
    nested: dict[str, Any] = {}
    for key, value in point.items():
        table, dot, name = key.partition(".")
        nested[table] = nested.get(table, {}) | {name: value} if dot else value
    nested.pop(NAME, None)
    return from_flat(cls, nested, "key")


def distinguish(points: list[Point]) -> list[Point]:
    """Each point with only what sets it apart from those that have the same keys, its drafter and its name."""
    values = defaultdict(list)
    for point in points:
        for key, value in point.items():
            values[key].append(value)
    varied = {key for key, own in values.items() if any(value != own[0] for value in own)}
    brief = [
        {key: value for key, value in point.items() if key in varied or key in ("drafter", NAME)} for point in points
    ]
    if len(_distinct(brief)) < len(brief):  # They differ only in whether a key is set.
        varied |= {key for key, own in values.items() if len(own) < len(points)}
    return [
        {key.split(".")[-1]: value for key, value in point.items() if key in varied or key in ("drafter", NAME)}
        for point in points
    ]
