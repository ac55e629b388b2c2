"""Prompts for evaluation and for corpora."""

import itertools
import operator
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jspec.common.console import warn
from jspec.common.errors import require, unknown
from jspec.data.layouts import prompt_from
from jspec.data.named_sets import is_set_name, rows_of_set
from jspec.data.prompt import Prompt
from jspec.data.prompt_store import repeated_id
from jspec.data.sources import rows_of
from jspec.data.tally import BadRow, BadRows, Tally, check_policy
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
        source: A file, a folder of shards, a pattern, an `hf://datasets/` path, or a set's name such as "spec-bench".
            Or a list of `Path` objects. Or any iterable of rows, strings, lists of token ids or `Prompt` objects.
        limit: Take this many, spread evenly over the categories.
        subset: Take this many, with each group in its true proportion. Use this for a figure to publish.
        category: Take only these categories or groups.
        column: Where a row's prompt or conversation is, if the usual names do not say.
        bad_rows: "refuse" stops at a row that cannot be used. "skip" leaves such rows out, and counts them by cause.

    Returns:
        The prompts, in their source's order.
    """
    require(limit is None or subset is None, "Give limit or subset, not both.")
    prompts, places = list[Prompt](), dict[str, str]()

    def keep(prompt: Prompt, place: str) -> None:
        if str(prompt.id) in places:
            raise repeated_id(prompt, places[str(prompt.id)])
        places[str(prompt.id)] = place
        prompts.append(prompt)

    if skipped := read_prompts(source, keep, column, bad_rows).lines():
        warn("\n".join(["Some rows cannot be used.", *skipped]), once=True)
    prompts = _in_categories(prompts, [category] if isinstance(category, str) else category)
    return (
        _spread(prompts, limit) if limit is not None else prompts if subset is None else _in_proportion(prompts, subset)
    )


def read_prompts(
    source: PromptSource, keep: Callable[[Prompt, str], None], column: str | None = None, bad_rows: BadRows = "refuse",
    rows: int | None = None,
) -> Tally:  # fmt: skip
    """Stream the first `rows` rows to `keep(prompt, place)`, which may raise `BadRow`. It returns what was skipped."""
    check_policy(bad_rows)
    column, tally, kept = column and column.strip().lower(), Tally(), 0
    require(not (column and is_set_name(source)), f"The set {source} has its own columns, so it takes no column.")
    found = rows_of_set(str(source)) if is_set_name(source) else rows_of(source, column)
    for index, (place, row) in enumerate(itertools.islice(found, rows)):
        try:
            keep(_as_prompt(row, index, column, from_file=isinstance(source, str | os.PathLike)), place)
            kept += 1
        except BadRow as fault:
            tally.reject(fault, place, bad_rows)
    nothing = f"{source} holds no prompts." if isinstance(source, str | os.PathLike) else "There are no prompts."
    require(kept, "\n".join([nothing, *tally.lines()]))
    return tally


def _as_prompt(row: Any, index: int, column: str | None, from_file: bool) -> Prompt:
    if isinstance(row, BadRow):
        raise row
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
    return SPEC_BENCH_GROUPS.get(prompt.category or "", prompt.category)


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


def _spread(prompts: list[Prompt], limit: int) -> list[Prompt]:
    require(limit >= 1, f"limit must be at least 1, not {limit}.")
    chosen = [prompts[index] for index in sorted(_in_turn(prompts, range(len(prompts)))[:limit])]
    found, fair = Counter(map(_group, chosen)), Counter(map(_group, _in_proportion(prompts, limit)))
    if missing := [str(group) for group in dict.fromkeys(map(_group, prompts)) if group not in found]:
        warn(f"limit {limit} leaves out {', '.join(missing)}. For a figure to publish, use subset.", once=True)
    elif (excess := found - fair) and excess.most_common(1)[0][1] > 1:
        group = excess.most_common(1)[0][0]
        warn(
            f"limit {limit} takes {found[group]} prompts from {group}, whose true share is {fair[group]}. "
            "For a figure to publish, use subset.",
            once=True,
        )
    return chosen


def _in_proportion(prompts: list[Prompt], count: int) -> list[Prompt]:
    """Seats go to groups by Sainte-Laguë's rule, so a larger subset holds every smaller one."""
    require(count >= 1, f"subset must be at least 1, not {count}.")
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
