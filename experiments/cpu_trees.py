"""Which tree decodes fastest at batch 1? This is how `jspec generate`'s trees for a CPU were chosen.

    python experiments/cpu_trees.py CORPUS [--target NAME --draft SMALL_MODEL]

The prompts are the first of a corpus, which training holds out. All trees start from one prefill of each, in turn.
"""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jspec
from jspec.decode import run_rounds
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET
from jspec.storage.files import write_text
from jspec.workflows.options import CPU_SHIPPED_VOCAB


@dataclass(frozen=True)
class Options:
    corpus: tyro.conf.Positional[Path]
    target: str = DEFAULT_TARGET
    draft: str | None = None
    """A small model. Without one, the drafter is eagle+ngram with the head that ships."""
    trees: tuple[tuple[int, int, int], ...] = ((3, 2, 4), (5, 3, 6), (7, 4, 8), (7, 4, 12), (7, 4, 16))
    """Depth, width and nodes of each."""
    min_confidence: tuple[float, ...] = (0.3,)
    draft_vocab: tuple[int, ...] = (CPU_SHIPPED_VOCAB,)
    """For the head."""
    limit: int = 14
    max_new_tokens: int = 48
    out: Path = Path("runs/cpu-trees.md")


def decoders(options, target):
    small = jspec.load_target(options.draft) if options.draft else None
    sizes = (None,) if small else options.draft_vocab
    for (depth, width, nodes), floor, size in itertools.product(options.trees, options.min_confidence, sizes):
        as_input = jnp.float32(floor)  # So that one compiled program serves every floor.
        if small:
            drafter = jspec.ModelDrafter(small, target, as_input)
        else:
            head = jspec.build_decoder(target, "eagle", drafter_options={"draft_vocab": size}).drafter.head
            drafter = jspec.MergedDrafter(jspec.EagleDrafter(head, as_input), jspec.NgramDrafter())
        # As in a greedy `jspec generate`, there is no noise to couple with.
        decoder = jspec.build_decoder(target, drafter, depth=depth, width=width, nodes=nodes, coupled=False)
        yield (depth, width, nodes, floor, size), decoder


def main(options):
    contenders = dict(decoders(options, jspec.load_target(options.target)))
    first, most = next(iter(contenders.values())), options.max_new_tokens
    length = min(1024, first.target.max_positions)
    totals = defaultdict(lambda: np.zeros(3))
    for sample in jspec.Corpus.load(options.corpus).samples[: options.limit]:
        prompt = sample.token_ids[: sample.spans[0][0]].tolist()
        prefilled = jspec.prefill(first, jspec.start(first, [prompt], jspec.Settings(max_new_tokens=most), length))
        for name, decoder in contenders.items():
            state, _ = jax.block_until_ready(run_rounds(decoder, jax.tree.map(jnp.copy, prefilled), 0, most))
            started = time.perf_counter()
            counts = np.asarray(run_rounds(decoder, state, most, most)[1].emitted.count)
            totals[name] += counts.sum(), np.count_nonzero(counts), time.perf_counter() - started
    header = ["depth", "width", "nodes", "min_confidence", "draft_vocab"]
    header += ["acceptance length", "ms per round", "tokens/s"]
    rows = [
        [*name, tokens / rounds, 1000 * seconds / rounds, tokens / seconds]
        for name, (tokens, rounds, seconds) in totals.items()
    ]
    table = Table("Trees at batch 1", header, rows)
    write_text(options.out, table.markdown())
    table.print()


if __name__ == "__main__":
    main(tyro.cli(Options))
