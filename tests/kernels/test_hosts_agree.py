"""Hosts with home folders of their own must compile the same programs. Here each host is a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from jspec.common.errors import JspecError
from jspec.devices import kernels, tuning_file
from pallas_kernels.checks.tuning import Tuned
from pallas_kernels.tree_attention.blocks import Blocks, Problem
from tests.support.kernels import described_target

TARGET = described_target(mesh=SimpleNamespace(is_multi_process=True))
TRITON = Tuned(Problem("pallas", "bfloat16", 64, heads=1, rows=4, slots=1024), Blocks(16, 64, 1, 2), 1.0)
SLOW_MOSAIC = replace(TRITON, problem=replace(TRITON.problem, kernel="mosaic"), seconds=2.0)


@pytest.fixture
def on_two_hosts(tmp_path, monkeypatch):
    """Runs `work` on each host, after `prepare(host)`, which may set what the host `lacks` and `fails`."""
    host, barrier, sent = threading.local(), threading.Barrier(2, timeout=10), [None, None]

    def gathered(value):
        sent[host.index] = value
        barrier.wait()
        values = np.stack(sent)
        barrier.wait()
        return values

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(multihost_utils, "process_allgather", gathered)
    monkeypatch.setattr(multihost_utils, "broadcast_one_to_all", lambda value: gathered(value)[0])
    monkeypatch.setattr(tuning_file, "cache_home", lambda: tmp_path / str(host.index))
    monkeypatch.setattr(kernels, "card_generation", lambda: 9)
    monkeypatch.setattr(kernels, "why_not", lambda name, *_: "a newer JAX" if name in host.lacks else None)
    monkeypatch.setattr(kernels, "remembered_check", lambda name, *_: "it is wrong" if name in host.fails else None)

    def run(work, *hosts):
        def as_host(index, own):
            host.index, host.lacks, host.fails = index, own.get("lacks", ()), own.get("fails", ())
            for entry in own.get("tuned", ()):
                tuning_file.add_tuning(entry)
            if own.get("is_damaged"):
                tuning_file.tuning_file().write_text("{")
            try:
                return work()
            except JspecError as error:
                return error

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(as_host, range(2), hosts))

    return run


@pytest.mark.parametrize(
    ("first", "second", "chosen"),
    [
        ({}, {}, "mosaic"),
        ({}, {"fails": ["mosaic"]}, "pallas"),
        ({"lacks": ["mosaic"]}, {"fails": ["pallas"]}, "xla"),
        ({"tuned": [TRITON, SLOW_MOSAIC]}, {}, "pallas"),
        ({}, {"tuned": [TRITON, SLOW_MOSAIC]}, "mosaic"),
    ],
)
def test_hosts_agree_on_the_kernel(first, second, chosen, on_two_hosts):
    assert on_two_hosts(lambda: kernels.resolve_kernel("auto", TARGET), first, second) == [chosen] * 2


def test_all_hosts_take_the_first_ones_blocks(on_two_hosts):
    hosts = {"tuned": [TRITON]}, {"tuned": [replace(TRITON, blocks=Blocks(32, 32, 2, 3)), SLOW_MOSAIC]}
    found = on_two_hosts(lambda: tuning_file.tuning_for("pallas", TARGET.mesh), *hosts)
    assert found == [((TRITON.problem, TRITON.blocks),)] * 2


@pytest.mark.parametrize(
    ("kernel", "first", "words"),
    [("mosaic", {"lacks": ["mosaic"]}, "needs"), ("auto", {"tuned": [TRITON], "is_damaged": True}, "Delete it")],
)
def test_what_stops_one_host_stops_all(kernel, first, words, on_two_hosts):
    for error in on_two_hosts(lambda: kernels.resolve_kernel(kernel, TARGET), first, {}):
        assert isinstance(error, JspecError) and words in str(error)
