"""Training on several hosts, which run the same command and share the output folder."""

import ipaddress
import os
import socket
from dataclasses import dataclass

import jax
from jax._src.clusters import ClusterEnv

from jspec.common.console import warn
from jspec.common.errors import JspecError, require

_SECONDS_TO_CONNECT = 300  # JAX's own limit.


@dataclass(frozen=True)
class Hosts:
    coordinator: str | None = None
    """HOST:PORT of the first host, which listens only there, or 'auto' under Slurm or Open MPI."""
    count: int | None = None
    """How many processes take part."""
    index: int | None = None
    """This process's place among them, from 0."""

    def connect(self) -> None:
        if self.coordinator in (None, "auto"):
            require(self.count is None and self.index is None, "hosts.count and hosts.index go with a HOST:PORT.")
        else:
            require(
                self.count and self.index in range(self.count),
                "hosts.coordinator needs hosts.count, and a hosts.index from 0 that is below it.",
            )
        if self.coordinator is None:
            return
        is_auto = self.coordinator == "auto"
        address, index = _from_scheduler() if is_auto else (self.coordinator, self.index)
        # JAX would listen on all of the machine's addresses, and asks no password.
        listening = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or address
        _host_and_port(address)
        if index == 0:
            _check_listening(listening)
        # Training saves a checkpoint on SIGTERM itself, so JAX must leave the signal alone.
        jax.config.update("jax_enable_preemption_service", False)
        # Given an address, JAX would still look for Slurm, and then keep one GPU for each process.
        detection = None if is_auto else "deactivate"
        try:
            jax.distributed.initialize(
                address, self.count, self.index, cluster_detection_method=detection, coordinator_bind_address=listening
            )
        except (ValueError, RuntimeError) as error:
            raise JspecError(f"Cannot connect the hosts: {error}") from None
        if jax.default_backend() == "gpu" and jax.process_count() > 1:
            # Hosts share out the autotuning of a program, and only the first writes to its cache. One that found the
            # program there would never do its share, and the others would wait for it for a day.
            jax.config.update("jax_enable_compilation_cache", False)


def _from_scheduler() -> tuple[str, int | None]:
    """The address and the index that JAX will find. It has no public way to ask before it listens."""
    given = os.environ.get("JAX_COORDINATOR_ADDRESS")
    address, _, index, _ = ClusterEnv.auto_detect_unset_distributed_params(
        given, None, None, None, None, _SECONDS_TO_CONNECT
    )
    if address is None:
        raise JspecError("hosts.coordinator 'auto' found neither Slurm nor Open MPI. Give the first host's HOST:PORT.")
    return address, index


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    require(
        host and port.isdecimal() and 0 < int(port) < 65_536,
        f"The coordinator's address must be HOST:PORT, such as 10.0.0.1:7700, not {address!r}.",
    )
    return host.strip("[]"), int(port)


def _check_listening(address: str) -> None:
    """JAX's server ends the process without a reason if it cannot listen."""
    host, port = _host_and_port(address)
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise JspecError(
            f"The first host cannot listen on {address}: {error.strerror}. Name one of its own addresses and a free "
            "port. If the others reach it by another address, put its own in JAX_COORDINATOR_BIND_ADDRESS."
        ) from None
    if ipaddress.ip_address(place[0]).is_loopback and host not in ("localhost", place[0]):
        warn(f"Here {host} means {place[0]}, which no other machine can reach. For those, name this one's IP address.")


def is_first_host() -> bool:
    """The first host writes every file but the checkpoints."""
    return jax.process_index() == 0
