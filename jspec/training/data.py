"""From a corpus to what a run trains on and what it holds out."""

import numpy as np
import pyarrow.compute

from jspec.common.console import say, warn
from jspec.common.errors import require
from jspec.data.sample import CorpusSample
from jspec.data.sample_table import SampleTable
from jspec.heads.head import Head
from jspec.models.outline import Outline
from jspec.training.config import TrainConfig
from jspec.training.packing import Packing

_FIRST_LABEL = 2  # The head reads the state of token 0 and token 1, so token 2 is the first that it can predict.


def split(table: SampleTable, count: int, target: Outline) -> tuple[SampleTable, list[CorpusSample]]:
    """Hold out the first `count` samples, which stay the same when a corpus is extended, and all that repeat them."""
    require(count < len(table), f"validation_samples is {count}, but the corpus has only {len(table)}.")
    largest = table.largest_id
    require(largest < target.vocab_size, f"The corpus has the token id {largest}, which the target does not.")
    if not count:
        return table, []
    prompts = table.column("prompt")
    repeats = pyarrow.compute.and_(
        pyarrow.compute.is_in(prompts, prompts[:count]), pyarrow.compute.not_equal(prompts, "")
    )
    rest = table.take(~(repeats.to_numpy(zero_copy_only=False) | np.isin(table.picks, table.picks[:count])))
    require(len(rest), "Every sample shares its prompt with a held-out one. Lower validation_samples.")
    if repeated := len(table) - len(rest) - count:
        say(f"{repeated} more samples are left out of training, since each shares its prompt with a held-out one.")
    return rest, list(table.take(slice(count)))


def packed(table: SampleTable, config: TrainConfig, target: Outline, head: Head, longest_row: int) -> Packing:
    # Unrolled attention has no window, so a row must fit inside the head's.
    windows = filter(None, head.windows if head.trains_on == "anchors" else ())
    length = min([row_length(table, config, target, longest_row), *windows])
    if length < (config.row_length or 0):
        warn(f"row_length is lowered to {length}, the most that this target and head can see.")
    is_useful = table.supervised_between(_FIRST_LABEL, length) > 0
    require(is_useful.any(), f"No supervised token lies within the row_length of {length}. Raise it.")
    if left_out := np.sum(~is_useful):
        warn(f"{left_out} of {len(table)} samples are left out: their replies lie past the row_length of {length}.")
    if cut := np.sum(is_useful & (table.lengths > length)):
        lost = table.supervised_between(length)[is_useful].sum()
        warn(f"{cut} of {len(table)} samples are cut to the row_length of {length}, losing {lost} supervised tokens.")
    return Packing(table.take(is_useful), length, config.unroll or 1)


def row_length(table: SampleTable, config: TrainConfig, target: Outline, longest_row: int) -> int:
    """The one in `config`, or else one that fits the longest sample, up to `longest_row`."""
    longest = int(table.lengths.max())
    roomy = max(longest, min(2 * longest, 512))  # Rows that hold a few samples need less padding.
    return min(config.row_length or min(-(-roomy // 32) * 32, longest_row), target.max_positions)
