"""Prompts for evaluation and for corpora."""

import hashlib
import http.client
import itertools
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from jspec.common.console import say, warn
from jspec.common.errors import JspecError, require, unknown
from jspec.data.prompt_files import Prompt, read_prompt_file
from jspec.storage.files import PathLike, atomic, cache_home
from jspec.storage.identity import digest

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
SPEC_BENCH_URL = (
    "https://raw.githubusercontent.com/hemingkx/Spec-Bench/"
    "fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data/spec_bench/question.jsonl"
)
SPEC_BENCH_SHA256 = "4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04"
MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
SPEC_BENCH_GROUPS = dict.fromkeys(MT_BENCH, "mt_bench") | {
    name: name for name in ("translation", "summarization", "qa", "math_reasoning", "rag")
}

PromptSource = PathLike | Sequence[Prompt | str | Sequence[int]]


def load_prompts(
    source: PromptSource, limit: int | None = None, *, subset: int | None = None, category: str | Sequence[str] = ()
) -> list[Prompt]:
    """Read prompts, and choose among them. The same arguments always choose the same ones.

    Args:
        source: A file, "builtin", "spec-bench", or a list of strings, lists of token ids or `Prompt` objects.
        limit: Take this many, spread evenly over the categories.
        subset: Take this many, with each group in its true proportion. Use this for a figure to publish.
        category: Take only these categories or groups.

    Returns:
        The prompts, in their source's order.
    """
    require(limit is None or subset is None, "Give limit or subset, not both.")
    if isinstance(source, str) or not isinstance(source, Sequence):
        path = BUILT_IN if source == "builtin" else spec_bench() if source == "spec-bench" else Path(source)
        prompts = read_prompt_file(path)
    else:
        prompts = [_as_prompt(index, item) for index, item in enumerate(source)]
        require(prompts, "There are no prompts.")
        require(len({str(prompt.id) for prompt in prompts}) == len(prompts), "Two prompts have the same id.")
    prompts = _in_categories(prompts, [category] if isinstance(category, str) else category)
    return (
        _spread(prompts, limit) if limit is not None else prompts if subset is None else _in_proportion(prompts, subset)
    )


def _as_prompt(index: int, item: Prompt | str | Sequence[int]) -> Prompt:
    if isinstance(item, Prompt):
        return item
    return Prompt(index, (item,)) if isinstance(item, str) else Prompt(index, prompt_ids=tuple(map(int, item)))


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


def spec_bench() -> Path:
    """Spec-Bench's prompts (Xia et al., 2024). Their terms are mixed, so they are fetched, not shipped."""
    path = cache_home() / "spec_bench.jsonl"
    content = path.read_bytes() if path.exists() else _download(path)
    require(
        hashlib.sha256(content).hexdigest() == SPEC_BENCH_SHA256,
        f"{path if path.exists() else SPEC_BENCH_URL} is not the pinned Spec-Bench file, whose SHA-256 is "
        f"{SPEC_BENCH_SHA256}. Put a good copy at {path}.",
    )
    if not path.exists():
        with atomic(path) as temporary:
            temporary.write_bytes(content)
    return path


def _download(path: Path) -> bytes:
    say(f"Downloading {SPEC_BENCH_URL}")
    try:
        with urllib.request.urlopen(SPEC_BENCH_URL, timeout=30) as response:
            return response.read()
    except (OSError, http.client.HTTPException) as error:
        raise JspecError(
            f"Cannot download Spec-Bench ({error}). On a machine with a connection, fetch {SPEC_BENCH_URL}. "
            f"Then save it as {path}, or give its path as the prompts."
        ) from None
