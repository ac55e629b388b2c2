"""The launch budget: compile jspec's programs for an H100 that is not there, and count what they would do.

    python -m experiments.gpu.budget [--layers 3] [--record]

It exits with 1 if a count is above the one recorded in budget.json. `make test-cuda` installs what it needs.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

import jspec
from experiments.gpu.absent_card import SCHEDULE_ONLY, absent_mesh, findings
from experiments.gpu.absent_engine import LIMIT, MAX_LENGTH, MEAN_LENGTH, AbsentEngine
from experiments.gpu.cards import bandwidth_of
from experiments.gpu.launches import read_schedule
from experiments.gpu.programs import (
    CHUNK,
    DEPTH,
    GEMMA4_E2B,
    GLM47_FLASH,
    GPT_OSS_20B,
    QWEN3_8B,
    QWEN3_30B_A3B,
    QWEN35_9B,
    SMOLLM3_3B,
    bytes_in,
    decoding,
    must_read,
    training,
    with_layers,
)
from jspec import decode
from jspec.cache.paging import Pools, split_pools
from jspec.evaluation.tables import Table
from jspec.heads.random_weights import LLAMA_8B
from jspec.storage.files import write_json, write_text

BUDGET_FILE = Path(__file__).with_name("budget.json")
GROUPS, ALL_LAYERS = ("llama", "meshes", "training", "others", "engine"), LLAMA_8B["num_hidden_layers"]
LONG_ROW, LAYER_GB = "training step on 8,192 tokens", 0.437
BANDWIDTH, ARITHMETIC = bandwidth_of("NVIDIA H100 80GB HBM3"), 989e12  # Bytes, and bfloat16 operations, per second.
# Sampling settings are data, so a row is a program and the branches that its settings skip.
TOP_P = ("if_penalty", "if_top_k", "if_logprobs")
GREEDY = (*TOP_P, "if_top_p", "if_sampled")
COUNTS = ("launches", "per target layer", "per draft level", "host round trips", "CUDA graphs")
CARD_GB, MOST_FOR_A_TREE = LIMIT / 1e9, 1.15
MESHES = {"tensor-parallel 2": ((1, 2), 1), "data-parallel 2": ((2, 1), 32)}  # Each one's shape and batch.
ENGINE_PROGRAMS = {
    "greedy round": AbsentEngine.rounds,
    "packed prefill": AbsentEngine.prefill,
    "drafter's prefill": AbsentEngine.drafters_prefill,
    "page copy": AbsentEngine.page_copy,
}
SIZES, SIZE_MARGIN = ("GB read", "GB written", "peak GB"), 1.02


def measure(function, arguments, static, rows, floor=None, mesh=None, assemble=True):
    """The figures of each row, which is a name and the branches that it skips. On a mesh they are one card's."""
    options = SCHEDULE_ONLY | (decode.GPU_OPTIONS["unrolled"] if floor else {})
    read = partial(figures, rows, floor, pool_sizes(arguments))
    return findings(read, "sm_90a", function, arguments, static, mesh, assemble, **options)


def pool_sizes(arguments):
    """The elements of each pool of pages, on one card."""
    pools = arguments[0] if isinstance(arguments[0], Pools) else split_pools(arguments)[1]
    return sorted({bytes_in(pool) // pool.dtype.itemsize for pool in jax.tree.leaves(pools)})


def figures(rows, floor, pools, dump, compiled):
    memory, found = compiled.memory_analysis(), {}
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    for name, skipped in rows.items():
        program, thunks = read_schedule(dump, skipped, floor is not None)
        launches = [thunk for thunk in thunks if thunk.is_launch]
        work = [(one.times, *program.traffic(one.instruction), program.operations(one.instruction)) for one in launches]
        read, written = (sum(item[0] * item[index] for item in work) for index in (1, 2))
        pairs = zip(launches, work, strict=True)
        verified = sum(times * (r + w) for one, (times, r, w, _) in pairs if "/draft/" not in one.instruction.scope)
        seconds = sum(times * max((r + w) / BANDWIDTH, operations / ARITHMETIC) for times, r, w, operations in work)
        found[name] = {
            "launches": sum(one.times for one in launches),
            "per target layer": between_attentions(launches, "verify") if floor else None,
            "per draft level": per_level(launches, name) if floor else None,
            "host round trips": sum(thunk.times for thunk in thunks if thunk.waits_for_device),
            "CUDA graphs": sum(thunk.times for thunk in thunks if thunk.kind == "kCommandBuffer"),
            "collectives": "yes" if program.has_collectives else None,
            "pool copies": sum(program.fills_any(one.instruction, pools) for one in launches),
            "GB read": read / 1e9,
            "GB written": written / 1e9,
            "GB moved, drafting apart": floor and verified / 1e9,
            "times the floor": floor and (read + written) / floor,
            "peak GB": (peak - memory.alias_size_in_bytes) / 1e9,
            "scratch GB": (peak - memory.alias_size_in_bytes - memory.argument_size_in_bytes) / 1e9,
            "roofline estimate, ms": 1000 * seconds,
        }
    return found


def per_level(launches, name):
    """Where a level is not one call of attention, the whole draft is shared among the levels."""
    if any(arch in name for arch in ("dflash", "dspark", "assistant")):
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


def rounds(config, batch, arch, rows, mesh_shape=None, assemble=True, **method):
    mesh = mesh_shape and absent_mesh(*mesh_shape)
    decoder, state = decoding(config, batch, arch, mesh, **method)
    arguments, capacity = (decoder, state, jnp.int32(1)), jspec.EngineConfig().rounds_per_call
    return measure(decode.run_rounds, arguments, (capacity,), rows, must_read(decoder, state), mesh, assemble)


def prefill_chunk(config, batch, arch, rows):
    prefill = jax.jit(decode.prefill_chunk, static_argnums=2, donate_argnums=1)
    return measure(prefill, decoding(config, batch, arch), (CHUNK,), rows)


def training_step(config, batch, arch, rows, **sizes):
    return measure(*training(config, batch, arch, **sizes), rows)


def engines(layers):
    """By name. A layer of GLM takes long to compile, and two are one of each kind."""
    is_whole = layers == ALL_LAYERS
    return {
        "Qwen3-8B": AbsentEngine(QWEN3_8B, "eagle3", 128, QWEN3_8B["num_hidden_layers"] if is_whole else layers),
        "GLM-4.7-Flash": AbsentEngine(GLM47_FLASH, "mtp", 64, GLM47_FLASH["num_hidden_layers"] if is_whole else 2),
    }


def engine_program(engine, build, rows):
    function, arguments = build(engine)
    floor = must_read(arguments[0].decoder, arguments[1]) if build is AbsentEngine.rounds else None
    return measure(function, arguments, (), rows, floor, assemble=False)


def programs(layers):
    """Each program's group, the names of its rows, and a function that compiles it and gives those rows."""
    is_whole, llama = layers == ALL_LAYERS, LLAMA_8B | {"num_hidden_layers": layers}

    def program(group, kind, config, batch, arch, rows, **more):
        rows = {f"{name}, batch {batch}": skipped for name, skipped in rows.items()}
        return group, list(rows), partial(kind, config, batch, arch, rows, **more)

    for batch in (1, 16) if is_whole else (1,):  # Each card of the data-parallel round runs batch 16 too.
        yield program("llama", rounds, llama, batch, None, {"plain step": GREEDY})
        yield program("llama", rounds, llama, batch, "eagle3", {"greedy round": GREEDY, "top-p round": TOP_P})
    for arch in ("dflash", "dflash2", "dspark"):
        yield program("llama", rounds, llama, 1, arch, {f"{arch} round": GREEDY}, assemble=arch != "dflash2")
    options = {"node_budget": 128, "window": 1024, "with_ngrams": True, "coupled": True}  # One program, to save time.
    yield program("llama", rounds, llama, 16, "eagle3", {"round with a node budget and more": GREEDY}, **options)
    for name, (shape, batch) in MESHES.items():
        rows = {f"{name}, greedy round": GREEDY, f"{name}, top-p round": TOP_P}
        yield program("meshes", rounds, llama, batch, "eagle3", rows, mesh_shape=shape)
    yield program("training", training_step, llama, 1, "eagle3", {LONG_ROW: ()}, tokens=8192)
    others = QWEN3_30B_A3B, QWEN35_9B, GEMMA4_E2B
    experts, qwen35, gemma = others if is_whole else map(with_layers, others, (2, 2, 3))
    yield program("others", rounds, experts, 1, "eagle3", {"Qwen3-30B-A3B, eagle3 round": GREEDY})
    yield program("others", rounds, qwen35, 1, None, {"Qwen3.5-9B, plain step": GREEDY})
    yield program("others", rounds, qwen35, 1, "mtp", {"Qwen3.5-9B, mtp round": GREEDY})
    yield program("others", rounds, gemma, 1, "assistant", {"Gemma 4 E2B, assistant round": GREEDY}, assemble=False)
    for model, engine in engines(layers).items():
        for name, build in ENGINE_PROGRAMS.items():
            yield "engine", [name := f"{model} engine, {name}"], partial(engine_program, engine, build, {name: GREEDY})
    if is_whole:
        yield program("others", rounds, SMOLLM3_3B, 1, "eagle3", {"SmolLM3-3B, eagle3 round": GREEDY})
        rows = {"coupled greedy round": GREEDY, "coupled top-p round": TOP_P}
        yield program("llama", rounds, llama, 1, "eagle3", rows, coupled=True)
        yield program("others", rounds, GPT_OSS_20B, 1, "eagle3", {"gpt-oss-20b, eagle3 round": GREEDY})
        yield program("others", prefill_chunk, qwen35, 1, "mtp", {"Qwen3.5-9B, prefill chunk": GREEDY})
        yield program("training", training_step, llama, 8, "eagle3", {"training step": ()})
        yield program("training", training_step, qwen35, 1, "mtp", {"Qwen3.5-9B, mtp training step": ()}, unroll=3)


def over_limits(found, layers):
    """What must hold whatever has been recorded."""
    for name, row in found.items():
        # The layers that were left out would add only their weights to a training step.
        peak = row["peak GB"] + (ALL_LAYERS - layers) * LAYER_GB * name.startswith(LONG_ROW)
        if peak > CARD_GB:
            yield f"{name}: it takes {peak:.1f} GB, and a model may use {CARD_GB:.1f}."
        if row["pool copies"]:
            yield f"{name}: it copies a pool {row['pool copies']} times."
        # NCCL cannot run in a conditional of a CUDA graph, so the host reads whether any row is still running.
        if "round" in name and row["host round trips"] > name.startswith("tensor-parallel"):
            yield f"{name}: it takes {row['host round trips']} host round trips."
        if name.startswith("data-parallel") and row["collectives"]:
            yield f"{name}: its cards should not need each other, but it has collectives."
    plain, tree = (found.get(f"Qwen3.5-9B, {name}, batch 1") for name in ("plain step", "mtp round"))
    if plain and tree:
        ratio = tree["GB moved, drafting apart"] / plain["GB moved, drafting apart"]
        if ratio > MOST_FOR_A_TREE:
            yield f"Verifying a tree of Qwen3.5 moves {ratio:.2f} times the bytes of a plain step."


def engine_memory(found, layers):
    """For each engine whose programs were all compiled, what it takes of the card at full depth."""
    for model, engine in engines(layers).items():
        rows = [found.get(f"{model} engine, {name}") for name in ENGINE_PROGRAMS]
        if all(rows):
            memory = engine.memory() | {"scratch GB": max(row["scratch GB"] for row in rows)}
            yield model, memory | {"GB in all": sum(value for key, value in memory.items() if key.endswith("GB"))}


def too_large(memories):
    for model, memory in memories.items():
        if memory["pages"] < memory["pages needed"]:
            yield f"{model}: its rows need {memory['pages needed']} pages, and its engine has {memory['pages']}."
        if memory["GB in all"] > CARD_GB:
            yield f"{model}: its engine takes {memory['GB in all']:.1f} GB, and may use {CARD_GB:.1f}."
    latent = (GLM47_FLASH["num_hidden_layers"] + 1) * (512 + 64) * 2  # With the MTP layer, in bfloat16.
    if (found := memories.get("GLM-4.7-Flash", {}).get("bytes a token", latent)) != latent:
        yield f"GLM-4.7-Flash caches {found} bytes a token, and its latents take {latent}."


def report(tables, out):
    """`tables` has each one's rows by name, under its title and the heading of those names."""
    texts = []
    for (title, heading), rows in tables.items():
        if rows:
            table = Table(title, [heading, *next(iter(rows.values()))], [[name, *rows[name].values()] for name in rows])
            table.print()
            texts.append(f"{title}\n\n{table.markdown()}")
    if out:
        write_text(out, "\n".join(texts))


def over_budget(found, budget):
    for name, row in found.items():
        for key in (*COUNTS, *SIZES):
            allowed = budget.get(name, {}).get(key, 0)
            if row[key] and row[key] > (allowed or 0) * (SIZE_MARGIN if key in SIZES else 1):
                yield f"{name}: {key} is {row[key]:g}, and its budget is {allowed}."


def main(options):
    found = {}
    for group, names, compile_rows in programs(options.layers):
        if group in options.targets and options.only in names[0]:
            found |= compile_rows()
            print(f"Compiled the {names[0]}.", file=sys.stderr)
    if not found:
        sys.exit(f"No program of {', '.join(options.targets)} has {options.only!r} in its name.")
    title = f"Compiled for an H100, and never run. Bytes and times are estimates. Llama has {options.layers} layers."
    memories = dict(engine_memory(found, options.layers))
    lengths = f"Whole engines with max_length {MAX_LENGTH}, whose rows average {MEAN_LENGTH}, in {CARD_GB:.1f} GB."
    report({(title, "program"): found, (lengths, "engine"): memories}, options.out)
    budgets, key = json.loads(BUDGET_FILE.read_text()), f"{options.layers} layers"
    if options.record:
        rows = {name: {k: row[k] and round(row[k], 4) for k in (*COUNTS, *SIZES)} for name, row in found.items()}
        budgets[key] = budgets.get(key, {}) | rows
        write_json(BUDGET_FILE, budgets)
    recorded = budgets.get(key, {})
    for name in found.keys() - recorded:
        print(f"No budget is recorded for the {name} with {key}.")
    excesses = [
        *over_budget({name: found[name] for name in found if name in recorded}, recorded),
        *over_limits(found, options.layers),
        *too_large(memories),
    ]
    print("\n".join(excesses) or "Every count is within its budget.")
    return int(bool(excesses))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--layers", type=int, default=ALL_LAYERS, help="of Llama; fewer also cut the other families and the programs")
    add("--targets", nargs="+", choices=GROUPS, default=GROUPS, help="the groups of programs to compile")
    add("--only", default="", help="compile only the programs whose names hold this")
    add("--record", action="store_true", help="make what is found the new budget")
    add("--out", type=Path, help="also write the table to this Markdown file")
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main(parse_options()))
