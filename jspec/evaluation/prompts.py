"""Prompts for evaluation and for corpora."""

import hashlib
import http.client
import itertools
import urllib.request
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from jspec.console import say
from jspec.errors import JspecError, require
from jspec.evaluation.prompt_files import Prompt, read_prompt_file
from jspec.files import PathLike, atomic, cache_home

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
SPEC_BENCH_URL = (
    "https://raw.githubusercontent.com/hemingkx/Spec-Bench/"
    "fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data/spec_bench/question.jsonl"
)
SPEC_BENCH_SHA256 = "4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04"

PromptSource = PathLike | Sequence[Prompt | str | Sequence[int]]


def load_prompts(source: PromptSource, limit: int | None = None) -> list[Prompt]:
    """Prompts from a file, from "builtin" or "spec-bench", or from a list of strings or token ids.

    `limit` takes that many, spread evenly over the categories: the same ones every time.
    """
    if isinstance(source, str) or not isinstance(source, Sequence):
        path = BUILT_IN if source == "builtin" else spec_bench() if source == "spec-bench" else Path(source)
        prompts = read_prompt_file(path)
    else:
        prompts = [_as_prompt(index, item) for index, item in enumerate(source)]
        require(prompts, "There are no prompts.")
        require(len({str(prompt.id) for prompt in prompts}) == len(prompts), "Two prompts have the same id.")
    return prompts if limit is None else _spread(prompts, limit)


def _as_prompt(index: int, item: Prompt | str | Sequence[int]) -> Prompt:
    if isinstance(item, Prompt):
        return item
    return Prompt(index, (item,)) if isinstance(item, str) else Prompt(index, prompt_ids=tuple(map(int, item)))


def _spread(prompts: list[Prompt], limit: int) -> list[Prompt]:
    require(limit >= 1, f"limit must be at least 1, not {limit}.")
    by_category = defaultdict(list)
    for index, prompt in enumerate(prompts):
        by_category[prompt.category].append(index)
    in_turn = [index for layer in itertools.zip_longest(*by_category.values()) for index in layer if index is not None]
    return [prompts[index] for index in sorted(in_turn[:limit])]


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
