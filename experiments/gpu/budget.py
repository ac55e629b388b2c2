"""The launch budget: compile jspec's programs for an H100 that is not there, and count what they would do.

    python -m experiments.gpu.budget [--layers 3] [--record]

It exits with 1 if a count is above the one recorded in budget.json. `make test-cuda` installs what it needs.
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import tyro

import jspec
from experiments.gpu.absent_card import compile_for
from experiments.gpu.cards import bandwidth_of
from experiments.gpu.launches import read_schedule
from jspec import decode
from jspec.cache.keys_values import KVCache
from jspec.evaluation.tables import Table
from jspec.heads.random_weights import (
    GPT_OSS_20B,
    LLAMA_8B,
    QWEN3_30B_A3B,
    QWEN35_9B,
    random_head,
    random_head_of,
    random_target,
)
from jspec.models.weights import cast
from jspec.storage.files import write_json, write_text
from jspec.training.losses import cross_entropy
from jspec.training.objectives import Objective
from jspec.training.packing import Rows
from jspec.training.step import start_learning, train_step, without_params

BUDGET_FILE = Path(__file__).with_name("budget.json")
CONTEXT, CHUNK, DEPTH, NODES = 2048, 512, 7, 32
BANDWIDTH, ARITHMETIC = bandwidth_of("NVIDIA H100 80GB HBM3"), 989e12  # Bytes, and bfloat16 operations, per second.
# Sampling settings are data, so a row is a program and the branches that its settings skip.
TOP_P = ("if_penalty", "if_top_k", "if_logprobs")
GREEDY = (*TOP_P, "if_top_p", "if_sampled")
COUNTS = ("launches", "per target layer", "per draft level", "host round trips", "CUDA graphs")
CARD_GB, MOST_FOR_A_TREE = 80, 1.15
SIZES, SIZE_MARGIN = ("GB read", "GB written", "peak GB"), 1.02


@dataclass(frozen=True)
class Options:
    layers: int = 32
    """Of Llama. Fewer compile faster and show the same launches for each layer, and the other families are then cut to
    one layer of each kind."""
    targets: tuple[Literal["llama", "others"], ...] = ("llama", "others")
    """The other families are compiled at batch 1 only."""
    batches: tuple[int, ...] = (1, 16)
    rounds_only: bool = False
    """Leave out Llama's plain step, prefill chunk and training step."""
    record: bool = False
    """Make what is found the new budget."""
    out: Path | None = None
    """Also write the table to this Markdown file."""


def decoding(config, batch, arch, control_flow="unrolled"):
    """The shapes of a decoder and its state."""

    def build():
        target, tree = random_target(config), {"depth": DEPTH, "nodes": NODES} if arch else {}
        head = arch and random_head_of(arch, target)
        drafter = cast(head, "bfloat16").drafter() if arch else "none"
        decoder = jspec.build_decoder(target, drafter, control_flow=control_flow, **tree).replace(kernel="mosaic")
        return decoder, jspec.start(decoder, [[2, 3]] * batch, jspec.Settings(), CONTEXT)

    return jax.eval_shape(build)


def training(config, batch):
    """The shapes of a step's arguments, and its objective: the defaults of `jspec train`, on rows of the context."""
    defaults = jspec.TrainConfig()
    objective = Objective(defaults.build_optimizer(), cross_entropy, defaults.unroll, remat=True, kernel="mosaic")

    def build():
        head, ids = random_head(target := random_target(config)), jnp.zeros((batch, CONTEXT), jnp.int32)
        return (
            start_learning(head, objective.optimizer),
            without_params(head),
            target,
            Rows(ids, ids, ids, ids > 0),
            None,
            jax.random.PRNGKey(0),
        )

    return jax.eval_shape(build), objective


def bytes_in(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def must_read(decoder, state):
    """The weights and the full caches that a round cannot do without. Of an embedding it needs only a few rows.

    All experts are counted, which a tree of 32 nodes can reach.
    """
    total = bytes_in((decoder.target, state.cache)) - bytes_in(decoder.target.embed_tokens)
    if head := getattr(decoder.drafter, "head", None):
        (cache,) = (part for part in vars(state.drafter).values() if isinstance(part, KVCache))
        if head.trains_on == "blocks":
            markov = head.markov_head and head.markov_head.markov_w2
            return total + bytes_in((head.fc, head.layers, head.lm_head, cache)) + DEPTH * bytes_in(markov)
        if head.drafter_name == "mtp":
            return total + DEPTH * bytes_in((head.fc, head.layer, head.lm_head, cache))
        total += bytes_in(head.fc) + DEPTH * bytes_in((head.midlayer, head.lm_head, cache))
    return total


def measure(function, arguments, static, rows, floor=None):
    """The figures of each row, which is a name and the branches that it skips."""
    options = decode.GPU_OPTIONS["unrolled"] if function is decode.run_rounds else {}
    with tempfile.TemporaryDirectory() as dump:
        memory = compile_for("sm_90a", function, arguments, Path(dump), static, **options).memory_analysis()
        schedules = {name: read_schedule(Path(dump), skipped, floor is not None) for name, skipped in rows.items()}
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    for name, (program, thunks) in schedules.items():
        launches = [thunk for thunk in thunks if thunk.is_launch]
        work = [(one.times, *program.traffic(one.instruction), program.operations(one.instruction)) for one in launches]
        read, written = (sum(item[0] * item[index] for item in work) for index in (1, 2))
        pairs = zip(launches, work, strict=True)
        verified = sum(times * (r + w) for one, (times, r, w, _) in pairs if "/draft/" not in one.instruction.scope)
        seconds = sum(times * max((r + w) / BANDWIDTH, operations / ARITHMETIC) for times, r, w, operations in work)
        yield name, {
            "launches": sum(one.times for one in launches),
            "per target layer": between_attentions(launches, "verify") if floor else None,
            "per draft level": per_level(launches, name) if floor else None,
            "host round trips": sum(thunk.times for thunk in thunks if thunk.waits_for_device),
            "CUDA graphs": sum(thunk.times for thunk in thunks if thunk.kind == "kCommandBuffer"),
            "GB read": read / 1e9,
            "GB written": written / 1e9,
            "GB moved, drafting apart": floor and verified / 1e9,
            "times the floor": floor and (read + written) / floor,
            "peak GB": (peak - memory.alias_size_in_bytes) / 1e9,
            "roofline estimate, ms": 1000 * seconds,
        }  # fmt: skip


def per_level(launches, name):
    """A block head's levels have no attention to tell them apart, so its whole draft is shared among them."""
    if name.startswith(("dflash", "dspark")):
        return -(-sum(one.times for one in launches if "/draft/" in one.instruction.scope) // DEPTH)
    return between_attentions(launches, "draft", skip=1)


def between_attentions(launches, stage, skip=0):
    """The launches from one attention kernel of a stage to the next, for the last pair before the last `skip`."""
    places = [
        place
        for place, thunk in enumerate(launches)
        if thunk.instruction.opcode == "custom-call"
        and f"/{stage}/" in thunk.instruction.scope
        and "tree_attention" in thunk.instruction.scope
    ]
    return places[-1 - skip] - places[-2 - skip] if len(places) >= 2 + skip else None


def all_rows(config, batch, rounds_only):
    rounds = (jspec.EngineConfig().rounds_per_call,)
    programs = {} if rounds_only else {None: {"plain step": GREEDY}}
    programs |= {arch: {f"{arch} round": GREEDY} for arch in ("dflash", "dspark") if batch == 1}
    for arch, rows in (programs | {"eagle3": {"greedy round": GREEDY, "top-p round": TOP_P}}).items():
        decoder, state = decoding(config, batch, arch)
        yield from measure(decode.run_rounds, (decoder, state, jnp.int32(1)), rounds, rows, must_read(decoder, state))
    if rounds_only:
        return
    prefill = jax.jit(decode.prefill_chunk, static_argnums=2, donate_argnums=1)
    yield from measure(prefill, (decoder, state), (CHUNK,), {"prefill chunk": GREEDY})
    arguments, objective = training(config, batch)
    yield from measure(train_step, arguments, (objective,), {"training step": ()})


def rows_of_other_families(is_whole):
    recurrent = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    for name, config, cut, archs in (
        ("Qwen3-30B-A3B", QWEN3_30B_A3B, {"num_hidden_layers": 2}, ("eagle3",)),
        ("Qwen3.5-9B", QWEN35_9B, recurrent, (None, "mtp")),
        ("gpt-oss-20b", GPT_OSS_20B, {"num_hidden_layers": 2}, ("eagle3",) if is_whole else ()),
    ):
        for arch in archs:
            decoder, state = decoding(config if is_whole else config | cut, 1, arch)
            rows, rounds = (
                {f"{name}, {f'{arch} round' if arch else 'plain step'}": GREEDY},
                (jspec.EngineConfig().rounds_per_call,),
            )
            yield from measure(
                decode.run_rounds, (decoder, state, jnp.int32(1)), rounds, rows, must_read(decoder, state)
            )


def over_limits(found):
    """What must hold whatever has been recorded."""
    for name, row in found.items():
        if row["peak GB"] > CARD_GB or (row["host round trips"] and "round" in name):
            yield f"{name}: it takes {row['peak GB']:.1f} GB and {row['host round trips']} host round trips."
    plain, tree = (found.get(f"Qwen3.5-9B, {name}, batch 1") for name in ("plain step", "mtp round"))
    if plain and (ratio := tree["GB moved, drafting apart"] / plain["GB moved, drafting apart"]) > MOST_FOR_A_TREE:
        yield f"Verifying a tree of Qwen3.5 moves {ratio:.2f} times the bytes of a plain step."


def over_budget(found, budget):
    for name, row in found.items():
        for key in (*COUNTS, *SIZES):
            allowed = budget.get(name, {}).get(key, 0)
            if row[key] and row[key] > (allowed or 0) * (SIZE_MARGIN if key in SIZES else 1):
                yield f"{name}: {key} is {row[key]:g}, and its budget is {allowed}."


def main(options):
    config, found = LLAMA_8B | {"num_hidden_layers": options.layers}, {}
    groups = [
        (batch, all_rows(config, batch, options.rounds_only)) for batch in options.batches if "llama" in options.targets
    ]
    groups += [(1, rows_of_other_families(options.layers == Options.layers))] * ("others" in options.targets)
    for batch, rows in groups:
        for name, row in rows:
            found[f"{name}, batch {batch}"] = row
            print(f"Compiled the {name} at batch {batch}.", file=sys.stderr)
    title = f"Compiled for an H100, and never run. Bytes and times are estimates. Llama has {options.layers} layers."
    table = Table(title, ["program", *row], [[name, *row.values()] for name, row in found.items()])
    table.print()
    if options.out:
        write_text(options.out, f"{title}\n\n{table.markdown()}")
    budgets, key = json.loads(BUDGET_FILE.read_text()), f"{options.layers} layers"
    if options.record:
        rows = {name: {k: row[k] and round(row[k], 4) for k in (*COUNTS, *SIZES)} for name, row in found.items()}
        budgets[key] = budgets.get(key, {}) | rows
        write_json(BUDGET_FILE, budgets)
    recorded = budgets.get(key, {})
    for name in found.keys() - recorded:
        print(f"No budget is recorded for the {name} with {key}.")
    excesses = [*over_budget({name: found[name] for name in found if name in recorded}, recorded), *over_limits(found)]
    print("\n".join(excesses) or "Every count is within its budget.")
    return int(bool(excesses))


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options)))
