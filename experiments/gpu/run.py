"""Check and time the kernels and whole rounds on a GPU, with random weights and no network.

    python -m experiments.gpu.run [--rehearse] [--out FILE] [--only WORD ...]

Rows are printed and saved as they come. One that fails says why, and the others go on, even if it kills its process.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.88")  # PyTorch needs the rest.

import multiprocessing
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import jax
import tyro

from experiments.gpu import measurements as measure
from experiments.gpu import peers
from jspec.devices.kernels import card_generation
from jspec.heads.random_weights import random_target
from jspec.storage.files import read_json, write_json
from pallas_kernels.back_ends import unmet_need
from pallas_kernels.tree_attention import tree_attention
from pallas_kernels.tree_attention.tuning import Workload

KERNELS, PEERS = ("mosaic", "pallas"), ("xla", "cudnn", "cudnn folded", "flex")
MAIN_JOB = ("main job", "corpus, train and bench", "auto")


HELD = {}


def held(build):
    """What the rows in hand share. The last is dropped before the next is built, since two may not fit."""
    if build not in HELD:
        HELD.clear()
        HELD[build] = build()
    return HELD[build]


def jobs(sizes):
    """Each row's names, and the function that measures it, the most valuable first."""
    kernels = [kernel for kernel in KERNELS if not unmet_need(kernel, 128, "bfloat16", card_generation())]
    target, context = partial(random_target, sizes.model), f"context {sizes.context}"

    def on_target(function, *arguments, **options):
        return lambda: function(sizes, held(target), *arguments, **options)

    def time_on(build, *arguments, **options):
        return measure.time_rounds(sizes, held(build), *arguments, **options)

    def speed_of(kernel):
        yield ("plain step", context, kernel), on_target(measure.time_rounds, kernel, arch=None)
        yield ("round", context, kernel), on_target(measure.time_rounds, kernel)

    best, *others = kernels or ["xla"]
    for kernel in kernels:
        yield ("check kernels", "bfloat16", kernel), partial(measure.check_kernels, kernel, "bfloat16")
    yield from speed_of(best)
    for form in ("unrolled", "loops"):
        yield (f"check rounds, {form}", "bfloat16", best), partial(measure.check_rounds, sizes, best, "bfloat16", form)
    yield ("round with loops", context, best), on_target(measure.time_rounds, best, "loops")
    yield ("round with split products", context, best), on_target(measure.time_rounds, best, split_k=True)
    yield ("round with top-p", context, best), on_target(measure.time_rounds, best, temperature=1.0)
    for kernel in others:
        yield from speed_of(kernel)
    yield ("training step", context, best), on_target(measure.time_training, best)
    for arch in ("dflash", "dspark"):
        yield (f"round with {arch}", context, best), on_target(measure.time_rounds, best, arch=arch)
    yield ("round, coupled", context, best), on_target(measure.time_rounds, best, temperature=1.0, coupled=True)
    yield ("training step of dspark", context, best), on_target(measure.time_training, best, "dspark")
    if "pallas" in kernels:
        yield ("check rounds", "float32", "pallas"), partial(measure.check_rounds, sizes, "pallas", "float32", "auto")
    for family in sizes.checked:  # In float32, since rounding could send a token to another expert.
        kernel = "pallas" if "pallas" in kernels else "xla"
        yield (
            (f"check rounds of {family}", "float32", kernel),
            partial(measure.check_rounds, sizes, kernel, "float32", "auto", family),
        )
    for name, (config, arch) in sizes.families.items():
        other = partial(random_target, config)
        for what, head in (("plain step", None), ("round", arch)):
            yield (what, f"{name}, {context}", best), partial(time_on, other, best, arch=head)
    for shape in sizes.attention:
        yield from kernel_jobs(sizes, kernels, *shape)
    yield MAIN_JOB, lambda: HELD.clear() or measure.main_job(sizes)


def kernel_jobs(sizes, kernels, batch, context, nodes):
    heads = sizes.model["num_attention_heads"], sizes.model["num_key_value_heads"], 128
    workload, shape = (
        partial(Workload.random, batch, context, nodes, *heads, "bfloat16"),
        f"{batch} x {context} x {nodes}",
    )
    contenders = {k: partial(Workload.measure, attend=partial(tree_attention, kernel=k)) for k in (*kernels, "xla")}
    contenders |= {"cudnn": partial(peers.cudnn, fold=False), "cudnn folded": partial(peers.cudnn, fold=True)}
    for name, contender in (contenders | {"flex": peers.flex}).items():
        yield ("attention", shape, name), lambda contender=contender: measure.time_attention(held(workload), contender)
    for kernel in (*kernels, "xla") if context == sizes.attention[0][1] else ():
        yield ("gather", shape, kernel), lambda kernel=kernel: measure.time_gather(held(workload), kernel)


def ratios(rows):
    seconds = {tuple(row["names"]): row["seconds"] for row in rows if "seconds" in row}
    for kernel in KERNELS:
        leads = []
        for (what, shape, name), own in seconds.items():
            others = [seconds.get((what, shape, peer)) for peer in PEERS]
            if (what, name) == ("attention", kernel) and any(others):
                leads.append(min(filter(None, others)) / own)
            if what.startswith("round") and name == kernel and ("plain step", shape, name) in seconds:
                yield f"{kernel}: plain steps per {what}, {shape}", own / seconds["plain step", shape, name]
        if leads:
            yield f"{kernel}: attention's speed over the best peer's", statistics.geometric_mean(leads)


def work(jobs, rehearse, out, only, deadline):
    """Measure the rows that `out` lacks. It exits with 1 to be started afresh, and with 2 if it cannot run."""
    if not rehearse and jax.default_backend() == "cpu":
        print("JAX sees no GPU. To try the script anyway, add --rehearse.", file=sys.stderr)
        sys.exit(2)
    about = {"format_version": 1, "device": jax.devices()[0].device_kind, "jax": jax.__version__, "rehearsal": rehearse}
    rows = read_json(out)["rows"]
    for names, job in jobs(measure.REHEARSAL if rehearse else measure.FULL):
        if list(names) in (row["names"] for row in rows) or not all(word in " ".join(names) for word in only):
            continue
        write_json(out, about | {"rows": [*rows, {"names": names, "failed": "its process died"}]})
        try:
            found = job() if time.time() < deadline or names == MAIN_JOB else {"skipped": "out of time"}
        except Exception as error:  # A peer may refuse a shape, and time on a GPU is too dear to stop for that.
            found = {"failed": f"{type(error).__name__}: {error}"[:300]}
        print(*names, *(f"{key} {value}" for key, value in found.items()), sep=" | ", flush=True)
        rows.append({"names": list(names), **found})
        write_json(out, about | {"rows": rows})
        if "CUDA_ERROR" in found.get("failed", ""):  # Every later call in this process would fail too.
            sys.exit(1)


def supervise(jobs, rehearse, out, only, seconds):
    """Start `work` again for as long as it dies having got further."""
    write_json(out, {"rows": []})
    deadline, done = time.time() + seconds, 0
    while True:
        worker = multiprocessing.get_context("spawn").Process(target=work, args=(jobs, rehearse, out, only, deadline))
        worker.start()
        worker.join()
        found = read_json(out)
        if worker.exitcode == 0 or len(found["rows"]) == done:
            break
        done = len(found["rows"])
    write_json(out, found | {"ratios": dict(ratios(found["rows"]))})
    for name, ratio in ratios(found["rows"]):
        print(f"{name}: {ratio:.2f}")
    return worker.exitcode or int(any("failed" in row and row["names"][2] not in PEERS for row in found["rows"]))


def main(
    rehearse: bool = False, out: Path = Path("runs/gpu.json"), only: tuple[str, ...] = (), seconds: float = 360
) -> int:
    """`rehearse` uses tiny sizes, which a CPU can run. `only` keeps the rows whose names have all these words.

    After `seconds`, no row is started but the main job.
    """
    return supervise(jobs, rehearse, out, only, seconds)


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
