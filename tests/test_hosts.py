"""Connecting hosts. Every address here is this machine's loopback."""

import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest

from jspec.common.errors import JspecError
from jspec.training.hosts import Hosts
from tests.support.paths import ROOT


@pytest.fixture
def address(monkeypatch):
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def calls(monkeypatch):
    calls = mock.Mock()
    monkeypatch.setattr(jax.config, "update", calls.update)
    monkeypatch.setattr(jax.distributed, "initialize", calls.initialize)
    return calls


@pytest.mark.slow
def test_the_coordinator_listens_only_on_the_address_that_it_is_given(address):
    program = (
        "import jax, psutil\nfrom jspec.training.hosts import Hosts\n"
        "jax.default_backend = lambda: 'cpu'\n"  # Starting it would open a port for collectives.
        f"Hosts({address!r}, 1, 0).connect()\n"
        "for one in psutil.Process().net_connections():\n"
        "    if one.status == 'LISTEN':\n"
        "        print(one.laddr.ip.removeprefix('::ffff:'))\n"
    )
    found = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True, timeout=200)
    assert found.split() == ["127.0.0.1"]


def test_an_address_turns_off_slurms_choice_of_gpus(address, calls):
    Hosts(address, 2, 1).connect()
    calls.initialize.assert_called_once_with(
        address, 2, 1, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def test_under_slurm_it_listens_on_the_first_node(address, calls, monkeypatch):
    host, port = address.split(":")
    slurm = {"JOB_ID": "1", "STEP_NODELIST": host, "NTASKS": "2", "PROCID": "0", "LOCALID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_COORDINATOR_PORT", port)
    Hosts("auto").connect()
    calls.initialize.assert_called_once_with(
        address, None, None, cluster_detection_method=None, coordinator_bind_address=address
    )


def test_an_address_that_the_user_gave_to_jax_wins(address, calls, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    Hosts("localhost:7700", 2, 0).connect()
    assert calls.initialize.call_args.kwargs["coordinator_bind_address"] == address


def test_an_address_that_cannot_work_is_refused_at_once(calls):
    for bad in ("localhost", ":7700", "localhost:0", "localhost:port"):
        with pytest.raises(JspecError, match="must be HOST:PORT"):
            Hosts(bad, 2, 1).connect()
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(JspecError, match=r"cannot listen on .* in use"),
    ):
        Hosts(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0).connect()
    calls.initialize.assert_not_called()


def test_hosts_with_gpus_keep_no_compile_cache(address, calls, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    Hosts(address, 2, 1).connect()
    calls.update.assert_called_with("jax_enable_compilation_cache", False)
