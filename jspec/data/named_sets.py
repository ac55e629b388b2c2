"""The usual evaluation sets, by name. Their terms differ, so each is fetched from its home, at a pinned revision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jspec.common.errors import JspecError
from jspec.data.readers import Row
from jspec.data.sources import rows_of
from jspec.data.speed_bench import is_speed_bench, speed_bench_rows
from jspec.storage.files import cache_home

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
SPEC_BENCH_URL = (
    "https://raw.githubusercontent.com/hemingkx/Spec-Bench/"
    "fd2c1cd7d2201ef71db4c5f4e455008f017967bf/data/spec_bench/question.jsonl"
)
SPEC_BENCH_SHA256 = "4b6d33e79484f9841c487ee87d1cf6aa8c6066f61d5d482ff09e5a007fafdf04"

# Results depend on this wording. docs/data.md states it.
_MATH = "{}\nThink step by step, and give the final answer in \\boxed{{}}."
_COMPLETE = "Complete this Python function.\n```python\n{}\n```"
_PROGRAM = "{}\nIt must pass these tests:\n{}"


@dataclass(frozen=True)
class HubSet:
    repo: str
    revision: str
    files: str
    reword: Callable[[dict[str, Any]], dict[str, Any]] = dict  # From a published row to a row of a prompt file.

    @property
    def path(self) -> str:
        return f"hf://datasets/{self.repo}@{self.revision}/{self.files}"


HUB_SETS = {
    "mt-bench": HubSet(
        "HuggingFaceH4/mt_bench_prompts", "e3a795c5e9a82ee40611c416b8a7786c73198991", "raw/question.jsonl",
    ),
    "gsm8k": HubSet(
        "openai/gsm8k", "740312add88f781978c0658806c59bc2815b9866", "main/test-*.parquet",
        lambda row: {"prompt": _MATH.format(row["question"]), "answer": row["answer"]},
    ),
    "math500": HubSet(
        "HuggingFaceH4/MATH-500", "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be", "test.jsonl",
        lambda row: {
            "id": row["unique_id"], "category": row["subject"], "prompt": _MATH.format(row["problem"]),
            "solution": row["solution"], "answer": row["answer"],
        },
    ),
    "humaneval": HubSet(
        "openai/openai_humaneval", "7dce6050a7d6d172f3cc5c32aa97f52fa1a2e544", "openai_humaneval/test-*.parquet",
        lambda row: {"id": row["task_id"], "prompt": _COMPLETE.format(row["prompt"].strip())},
    ),
    "mbpp": HubSet(
        "google-research-datasets/mbpp", "4bb6404fdc6cacfda99d4ac4205087b89d32030c", "full/test-*.parquet",
        lambda row: {"id": row["task_id"], "prompt": _PROGRAM.format(row["text"], "\n".join(row["test_list"]))},
    ),
    "alpaca": HubSet("tatsu-lab/alpaca", "dce01c9b08f87459cf36a430d809084718273017", "data/train-*.parquet"),
}  # fmt: skip
SET_NAMES = ("builtin", "spec-bench", *HUB_SETS)


def is_set_name(source: Any) -> bool:
    """A name wins over a file or folder, which is written `./gsm8k`. Else `--out gsm8k` would become the prompts."""
    return is_speed_bench(source) or (isinstance(source, str) and source in SET_NAMES)


def rows_of_set(name: str) -> Iterator[Row]:
    if is_speed_bench(name):
        return speed_bench_rows(name)
    if name not in HUB_SETS:
        return rows_of(BUILT_IN if name == "builtin" else spec_bench())
    return (
        (place, HUB_SETS[name].reword(row) if isinstance(row, dict) else row)
        for place, row in rows_of(HUB_SETS[name].path)
    )


def spec_bench() -> Path:
    """Spec-Bench's prompts (Xia et al., 2024). Their terms are mixed, so they are fetched, not shipped."""
    import pooch

    path = cache_home() / "spec_bench.jsonl"
    try:
        return Path(pooch.retrieve(SPEC_BENCH_URL, SPEC_BENCH_SHA256, path.name, path.parent))
    except (OSError, ValueError) as error:
        raise JspecError(
            f"Cannot download Spec-Bench ({error}). On a machine with a connection, fetch {SPEC_BENCH_URL}. "
            f"Then save it as {path}, or give its path as the prompts."
        ) from None
