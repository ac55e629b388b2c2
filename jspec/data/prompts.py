"""Prompts for evaluation and for corpora."""

import contextlib
import itertools
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.data.layouts import prompt_from
from jspec.data.messages import TooDeep
from jspec.data.named_sets import is_set_name, rows_of_set
from jspec.data.prompt import SPEED_BENCH, Prompt
from jspec.data.prompt_store import PromptStore
from jspec.data.sources import rows_of
from jspec.data.tally import BadRow, BadRows
from jspec.models.text_limits import TOO_LONG, is_too_deep, is_too_long
from jspec.storage.files import PathLike
from jspec.storage.identity import digest

MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
SPEC_BENCH_GROUPS = dict.fromkeys(MT_BENCH, "mt_bench") | {
    name: name for name in ("translation", "summarization", "qa", "math_reasoning", "rag")
}

PromptSource = PathLike | Iterable[Any]


def load_prompts(
    source: PromptSource,
    limit: int | None = None,
    *,
    subset: int | None = None,
    category: str | Sequence[str] = (),
    column: str | None = None,
    bad_rows: BadRows = "refuse",
) -> list[Prompt]:
    """Read prompts, and choose among them. The same arguments always choose the same ones.

    Args:
        source: A file, a folder of shards, a pattern, an `hf://datasets/` path, or a set's name such as "spec-bench"
            or "speed-bench:DIR". Or a list of `Path` objects. Or any iterable of rows, strings, lists of token ids or
            `Prompt` objects.
        limit: A second spelling of `subset`.
        subset: Take this many, with each group in its true proportion. SPEED-Bench's categories take turns.
        category: Take only these categories or groups.
        column: Where a row's prompt or conversation is, if the usual names do not say.
        bad_rows: "refuse" stops at a row that cannot be used. "skip" leaves such rows out, and counts them by cause.

    Returns:
        The prompts, in their source's order.
    """
    require(None in (limit, subset) or limit == subset, "limit is a second spelling of subset. Give only one.")
    subset = limit if subset is None else subset
    require(subset is None or subset >= 1, f"subset, or limit, must be at least 1, not {subset}.")
    with read_prompts(source, column, bad_rows) as store:
        prompts = [store[number][1] for number in range(len(store))]
    if skipped := store.skipped.lines():
        warn("\n".join(["Some rows cannot be used.", *skipped]), once=True)
    prompts = _in_categories(prompts, [category] if isinstance(category, str) else category)
    if subset is None:
        return prompts
    return (spread_over_categories if benchmark_of(prompts) == SPEED_BENCH else _in_proportion)(prompts, subset)


def benchmark_of(prompts: Sequence[Prompt]) -> str | None:
    """The one that all of them are from."""
    names = {prompt.benchmark for prompt in prompts}
    return names.pop() if len(names) == 1 else None


@contextlib.contextmanager
def read_prompts(
    source: PromptSource, column: str | None, bad_rows: BadRows, keep_replies: bool = False, rows: int | None = None
) -> Iterator[PromptStore]:
    """The prompts of the first `rows` rows, on disk until the block ends."""
    if bad_rows not in get_args(BadRows):
        raise unknown("bad_rows", bad_rows, get_args(BadRows))
    is_set, from_file = is_set_name(source), isinstance(source, str | os.PathLike)
    require(not (column and is_set), "A set that is given by name has its own columns, so it takes no column.")
    column = column and column.strip().lower()
    found = rows_of_set(str(source)) if is_set else rows_of(source, column)
    with contextlib.closing(PromptStore(keep_replies)) as store:
        for index, (place, row) in enumerate(itertools.islice(found, rows)):
            try:
                store.add(as_prompt(row, index, column, from_file), place)
            except BadRow as fault:
                store.skipped.reject(fault, place, bad_rows)
        nothing = f"{source} holds no prompts." if from_file else "There are no prompts."
        require(store, "\n".join([nothing, *store.skipped.lines()]))
        yield store


def as_prompt(row: Any, index: int = 0, column: str | None = None, from_file: bool = False) -> Prompt:
    """`index` is the id of a row that has none. It raises `BadRow` for one that is unfit or passes a limit."""
    if isinstance(row, BadRow):
        raise row
    if is_too_deep(vars(row) if isinstance(row, Prompt) else dict(row) if isinstance(row, Mapping) else row):
        raise TooDeep
    prompt = _converted(row, index, column, from_file)
    extras = [str(part) for part in (prompt.template_options, prompt.system) if part]
    texts = map(str, prompt.transcript) if prompt.transcript else (*prompt.turns, *prompt.replies)
    if is_too_long([*extras, *texts]):
        raise BadRow(f"this row {TOO_LONG}", "shorten or split it")
    return prompt


def _converted(row: Any, index: int, column: str | None, from_file: bool) -> Prompt:
    if isinstance(row, Prompt):
        return row
    if from_file or isinstance(row, Mapping):
        return prompt_from(row, index, column)
    if isinstance(row, str):
        return Prompt(index, (row,))
    if isinstance(row, list | tuple) and row and isinstance(row[0], Mapping):
        return prompt_from({"messages": list(row)}, index)
    try:
        return Prompt(index, prompt_ids=tuple(map(operator.index, row)))
    except TypeError:
        raise BadRow("this is not text, token ids, messages or a row with columns", f"{row!r:.40}") from None


def _group(prompt: Prompt) -> str | None:
    """Spec-Bench reports MT-Bench's eight categories as one group. Any other category is a group of its own."""
    return prompt.category if prompt.benchmark else SPEC_BENCH_GROUPS.get(prompt.category or "", prompt.category)


def _in_categories(prompts: list[Prompt], names: Sequence[str]) -> list[Prompt]:
    labels = [{label.casefold() for label in (prompt.category, _group(prompt)) if label} for prompt in prompts]
    for name in names:
        if not any(name.casefold() in own for own in labels):
            raise unknown("category", name, set().union(*labels))
    wanted = {name.casefold() for name in names}
    return [prompt for prompt, own in zip(prompts, labels, strict=True) if own & wanted or not wanted]


def _in_turn(prompts: list[Prompt], indices: Iterable[int]) -> list[int]:
    """The first of each category, then the second of each, and so on."""
    by_category = defaultdict(list)
    for index in indices:
        by_category[prompts[index].category].append(index)
    return [index for layer in itertools.zip_longest(*by_category.values()) for index in layer if index is not None]


def spread_over_categories(prompts: list[Prompt], count: int) -> list[Prompt]:
    """The first prompt of each category, then the second, and so on, whatever their proportions."""
    return [prompts[index] for index in sorted(_in_turn(prompts, range(len(prompts)))[:count])]


def _in_proportion(prompts: list[Prompt], count: int) -> list[Prompt]:
    """Groups share the `count` by Sainte-Laguë's rule, under which a larger subset holds every smaller one."""
    groups = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[_group(prompt)].append(index)
    claims = [
        ((seat + 0.5) / len(members), order, index)
        for order, members in enumerate(groups.values())
        for seat, index in enumerate(_evenly(prompts, members))
    ]
    return [prompts[index] for index in sorted(index for *_, index in sorted(claims)[:count])]


def _evenly(prompts: list[Prompt], members: list[int]) -> list[int]:
    """A group's prompts in a fixed random order, with its categories in turn. A file's first rows may be odd."""
    return _in_turn(prompts, sorted(members, key=lambda index: digest(str(prompts[index].id))))
