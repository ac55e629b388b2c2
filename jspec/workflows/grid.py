"""Read an experiment file, and expand its lists into cells."""

import functools
import itertools
import json
import math
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from jspec.build import find_verifier
from jspec.common.errors import JspecError, require, unknown
from jspec.common.options import Option, flat_fields
from jspec.storage.identity import without
from jspec.training.config import TrainConfig
from jspec.workflows.corpus_options import CorpusOptions
from jspec.workflows.locations import Finder, beside, located
from jspec.workflows.options import METHODS, Run, options_of_methods, resolve, with_drafter
from jspec.workflows.toml_file import read_toml

MAX_CELLS = 5000
_TOO_MANY = f"The experiment has more than {MAX_CELLS:,} cells. Shorten its lists, or split it into several files."
NAME = "name"  # The key of a [[bench]] table that names its cells.
_STAGES = ("corpus", "train", "bench")
_NEED_A_DRAFTER = ("depth", "width", "nodes", "growth", "coupled", "node_budget", "adaptive", "speculate_up_to")

Point = dict[str, Any]  # One value for each key. A method's own options have dotted keys.
T = TypeVar("T")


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
    _check_keys(shared, Run, "key", also=_STAGES)

    def stage(name: str, cls: type, inherited: Mapping[str, Any]) -> Iterator[Point]:
        tables = document.get(name, [{}] if name == "bench" else [])
        for table in tables if isinstance(tables, list) else [tables]:
            require(isinstance(table, dict), f"{name} must be a table, written [{name}] or [[{name}]].")
            _check_keys(table, cls, f"key in [{name}]", also=(NAME,) if cls is Run else ())
            named = {NAME: table.pop(NAME)} if NAME in table else {}
            require(all(isinstance(one, str) and one.strip() for one in named.values()), "name must be some text.")
            points = _points(_flatten(inherited) | _flatten(table), cls, functools.partial(beside, base))
            yield from (named | point for point in points)

    # They say how the target is run, so training takes them too.
    source = {key: value for key, value in shared.items() if key.startswith("hidden_states")}
    stages = stage("corpus", CorpusOptions, {}), stage("train", TrainConfig, source), stage("bench", Run, shared)
    corpora, heads, cells = (_distinct(within_limit(points)) for points in stages)
    require(len(corpora) <= 1, "An experiment has one corpus, so [corpus] takes no lists.")
    require(corpora or not heads, "[train] needs a [corpus] to train on.")
    return Experiment(corpora[0] if corpora else None, heads, cells)


def _distinct(points: Iterable[Point]) -> list[Point]:
    return list({json.dumps(point, sort_keys=True, default=str): point for point in points}.values())


def _check_keys(table: Mapping[str, Any], cls: type, what: str, also: tuple[str, ...] = ()) -> None:
    known = [*flat_fields(cls), *also]
    for key in table:
        if key not in known:
            raise unknown(what, key, known)
        require(key not in METHODS or isinstance(table[key], dict), f"{key} must be a table: {key}.NAME = value.")


def _flatten(table: Mapping[str, Any]) -> Point:
    own = {f"{key}.{name}": value for key in METHODS for name, value in table.get(key, {}).items()}
    return {key: value for key, value in table.items() if key not in METHODS} | own


def _points(table: Point, cls: type, find: Finder) -> Iterator[Point]:
    """Every combination. An option is dropped for methods that lack it, but some method must have it."""

    def product(known: Mapping[str, Option]) -> Iterator[Point]:
        lists = {key: _choices(key, table[key], known[key], find) for key in table if key in known}
        require(math.prod(map(len, lists.values())) <= MAX_CELLS, _TOO_MANY)
        return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))

    offered: set[str] = set()
    for point in product(flat_fields(cls)):
        tables = options_of_methods(cls, point).items()
        known = {f"{name}.{key}": option for name, options in tables for key, option in options.items()}
        kept = _usable(with_drafter(cls, point), takes_draft="drafter_options.draft" in known)
        offered |= {*known, *kept}
        yield from (kept | own for own in product(known))
    for key in table.keys() - offered:
        require("." in key, f"{key} is set, but no drafter beside it takes it.")
        raise unknown("option", key, (name for name in offered if "." in name))


def _choices(key: str, value: Any, option: Option, find: Finder) -> list[Any]:
    """A list is swept. For an option that takes a list, a list of lists is."""
    require(value != [], f"{key} is an empty list.")
    takes_list = any(typing.get_origin(kind) in (tuple, list) for kind in (option.hint, *typing.get_args(option.hint)))
    is_swept = isinstance(value, list) and (not takes_list or all(isinstance(item, list) for item in value))
    return [located(item, option, find) for item in (value if is_swept else [value])]


def _usable(point: Point, takes_draft: bool) -> Point:
    """Without the options that its drafter or its verifier has no use for."""
    unused = [] if takes_draft else ["draft"]
    if point.get("drafter") == "none":
        unused += _NEED_A_DRAFTER
    if "verifier" in point and not getattr(find_verifier(point["verifier"]).build, "same_text", False):
        unused += ["coupled", "node_budget"]
    return without(point, *unused)


def record_of(point: Point, cls: type[T]) -> T:
    given: dict[str, Any] = {}
    for key, value in without(point, NAME).items():
        table, dot, name = key.partition(".")
        given[table] = given.get(table, {}) | {name: value} if dot else value
    return resolve(cls, given, "key")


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
