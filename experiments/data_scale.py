"""The data path at scale, on synthetic text. Each measurement is a process of its own.

    python experiments/data_scale.py conversations [--counts 50000 500000]
    python experiments/data_scale.py first-batch [--tokens 1000000 1000000000]

Files go to `--folder`, and are used again if they are there.
"""

import contextlib
import multiprocessing
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tyro

import jspec
from jspec.data.corpus_folder import part_name, shard_writer
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET
from jspec.models.loading import load_target
from jspec.training import loop

ROWS_PER_FILE = 50_000


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def write_conversations(path, target, seed, scale):
    """One to three turns of the tokenizer's own words, drawn by Zipf's law: 4 kB a row at a `scale` of 1."""
    tokenizer, rng = load_target(target, layers=False).tokenizer, np.random.default_rng(seed)
    words = np.array(
        [word for id in range(tokenizer.core.get_vocab_size()) if re.fullmatch(" [a-z]+", word := tokenizer.piece(id))]
        or ["a"],
        object,
    )
    shares = 1 / np.arange(1, len(words) + 1)
    pool = "".join(rng.choice(words, int(4_000_000 * scale), p=shares / shares.sum()))

    def message(role, longest):
        longest = int(longest * scale)
        start = rng.integers(len(pool) - longest)
        return {"from": role, "value": pool[start : start + rng.integers(longest // 4, longest)].strip() + "."}

    rows = [
        {
            "conversations": [
                one for _ in range(rng.integers(1, 4)) for one in (message("human", 600), message("gpt", 2600))
            ]
        }
        for _ in range(ROWS_PER_FILE)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path.with_suffix(".tmp"), row_group_size=1000, compression="none")
    path.with_suffix(".tmp").rename(path)


def tokenise(files, target):
    """The baseline: format each conversation once, and tokenise in batches on all cores. Reading is not timed."""
    tokenizer, seconds, roles = load_target(target, layers=False).tokenizer, 0.0, {"human": "user", "gpt": "assistant"}
    for batch in (batch for file in files for batch in pq.ParquetFile(file).iter_batches(1000)):
        chats = [[{"role": roles[m["from"]], "content": m["value"]} for m in row] for row in batch[0].to_pylist()]
        started = time.perf_counter()
        texts = [tokenizer.format_quietly(chat, reply=False) for chat in chats]
        [one.ids for one in tokenizer.core.encode_batch_fast(texts, add_special_tokens=False)]
        seconds += time.perf_counter() - started
    return seconds


def build(files, target, out):
    shutil.rmtree(out, ignore_errors=True)
    model, config = jspec.load_target(target, layers=False), jspec.CorpusConfig(keep_replies=True, max_length=4096)
    started = time.perf_counter()
    corpus = jspec.build_corpus(model, None, files, config, out=out)
    return time.perf_counter() - started, peak_gb(), corpus.tokens


def conversations(
    counts: tuple[int, ...] = (50_000, 500_000),
    scale: float = 1.0,
    target: str = DEFAULT_TARGET,
    folder: Path = Path("runs/data-scale"),
):
    """Conversations in Parquet become a corpus, beside the tokenizer and the template alone."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for count in counts:
        files = [folder / f"chats-{scale}-{number}.parquet" for number in range(-(-count // ROWS_PER_FILE))]
        for seed, file in enumerate(files):
            if not file.exists():
                alone(write_conversations, file, target, seed, scale)
        baseline = alone(tokenise, files, target)
        seconds, peak, tokens = alone(build, files, target, folder / "corpus")
        size = sum(file.stat().st_size for file in files) / 1e9
        rows.append([len(files) * ROWS_PER_FILE, size, tokens, baseline, seconds, seconds / baseline, peak])
    header = ["conversations", "Parquet, GB", "supervised tokens", "tokenizer, s", "corpus, s", "ratio", "peak GB"]
    Table("From Parquet to a corpus", header, rows).print()


def write_tokens(folder, tokens):
    """Samples of 200 to 1,800 random tokens, of which the last three quarters are supervised."""
    rng = np.random.default_rng(0)
    pool = np.minimum(rng.zipf(1.2, 1_000_000), 40_000).astype(np.int32)
    with shard_writer(folder, part_name(0, 1), {"settings": {"tokens": tokens}, "target": None}) as writer:
        index = writer.next
        while writer.tokens < 0.75 * tokens:
            size, start = int(rng.integers(200, 1800)), rng.integers(len(pool) - 1800)
            writer.add(index, [jspec.CorpusSample(pool[start : start + size], ((size // 4, size),), f"{index:010x}")])
            index += 1


def time_first_batch(folder, target):
    """From `Corpus.load`, through all that `jspec.train` does before it compiles, to the rows of its first step."""

    def first_rows(run):
        run.packing.rows(run.batch(1))
        raise StopIteration

    model, loop.Run.fit = jspec.load_target(target), first_rows
    started = time.perf_counter()
    with contextlib.suppress(StopIteration):
        jspec.train(model, jspec.Corpus.load(folder), jspec.TrainConfig(validation_samples=8))
    return time.perf_counter() - started, peak_gb()


def first_batch(
    tokens: tuple[int, ...] = (1_000_000, 1_000_000_000),
    target: str = DEFAULT_TARGET,
    folder: Path = Path("runs/data-scale"),
):
    """How long training takes to reach its first batch."""
    rows = []
    for count in tokens:
        alone(write_tokens, folder / f"tokens-{count}", count)
        rows.append([count, *alone(time_first_batch, folder / f"tokens-{count}", target)])
    Table("Training's first batch", ["tokens in the corpus", "seconds", "peak GB"], rows).print()


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"conversations": conversations, "first-batch": first_batch})
