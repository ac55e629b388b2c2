"""Tokens, rounds and trees against the implementations of each method's authors."""

import itertools

import jax
import numpy as np
import pytest

import jspec
from jspec.engine.policy import Fixed
from tests.support.decoding import paths
from tests.support.marks import slow
from tests.support.paths import ORACLES, SMOLLM2, SMOLLM2_COMMIT, needs_oracles, read_rows

pytestmark = [needs_oracles, pytest.mark.usefixtures("one_batch_size")]


def check(target, oracle, kernel, batch_size):
    drafter = jspec.load_head(ORACLES / oracle.replace("ddtree", "dflash"), target).drafter()
    rows = read_rows(ORACLES / f"{oracle}.jsonl")
    common = jspec.build_decoder(target, drafter, kernel=kernel, coupled=False)  # As a greedy run has it.
    config = jspec.EngineConfig(batch_size=batch_size, max_length=min(160, target.max_positions), prefill_chunk=32)
    for (depth, width, nodes), group in itertools.groupby(
        sorted(rows, key=lambda row: row["nodes"]), lambda row: (row["depth"], row["width"], row["nodes"])
    ):
        shape = jspec.build_decoder(target, drafter, depth=depth, width=width, nodes=nodes, coupled=False).shape
        engine = jspec.Engine(common, config, Fixed(shape))  # Trees that a policy chooses share one prefill.
        requests = [
            (row, engine.submit(row["turns"][0] if "turns" in row else row["prompt_ids"], settings, trace=True))
            for row in group
            for settings in [jspec.Settings(max_new_tokens=row["max_new_tokens"])]
        ]
        while engine.busy:
            engine.step()
        for row, request in requests:
            assert request.prompt_ids == row["prompt_ids"]
            assert (request.token_ids, request.rounds) == (row["token_ids"], row["rounds"])
            assert row["first_trees"]
            for ours, theirs in zip(request.trace, row["first_trees"], strict=False):
                assert paths(ours["tokens"], ours["parents"]) == paths(theirs["tokens"], theirs["parents"])


@pytest.mark.parametrize(
    ("head", "kernel", "batch_size"),
    [
        ("eagle3", "native", 4),
        *slow(("eagle3", "xla", 4), ("eagle3", "pallas", 1), ("eagle1", "native", 1), ("eagle1", "pallas", 4)),
    ],
)
def test_tiny(head, kernel, batch_size):
    check(jspec.load_target(ORACLES / "tiny/target", dtype="float32"), f"tiny/{head}", kernel, batch_size)


@pytest.mark.parametrize("oracle", ["dflash", *slow("ddtree", "dflash2", "dspark")])
def test_tiny_block_heads(oracle):
    target = jspec.load_target(ORACLES / "tiny/target", dtype="float32")
    check(target, f"tiny/{oracle}", "native", 4)
    head, rows = (
        jspec.load_head(ORACLES / "tiny" / oracle.replace("ddtree", "dflash"), target),
        read_rows(ORACLES / f"tiny/{oracle}.jsonl"),
    )
    decoder = jspec.build_decoder(target, head.drafter())
    state = jspec.prefill(decoder, jspec.start(decoder, [row["prompt_ids"] for row in rows], jspec.Settings()))
    hidden, _ = jax.jit(jspec.BlockDrafter.states)(decoder.drafter, state.drafter)
    for row, logits in zip(rows, head.logits(hidden), strict=True):
        first = row["first_trees"][0]
        np.testing.assert_allclose(
            logits + head.correction(np.array(first["tokens"][: len(logits)])), first["logits"], atol=1e-4
        )


@pytest.mark.slow
def test_smollm2(optimised):
    target = jspec.load_target(f"{SMOLLM2}@{SMOLLM2_COMMIT}", dtype="float32")
    check(target, "smollm2-135m/eagle3", "native", 4)
