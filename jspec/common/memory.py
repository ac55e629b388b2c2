"""How much of a GPU's memory JAX may use, and how much it does. Importing this does not import JAX."""

import os

FRACTION_VARIABLE, _OLDER_VARIABLE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
SHARE_OF_CARD = 0.95  # The driver, CUDA graphs and NCCL need the rest.
_WHOLE_CARD = f"{SHARE_OF_CARD:.4f}"  # The trailing zeros tell this default from a value that the user wrote.


def allow_whole_card() -> None:
    """Lift JAX's limit of 75%, unless the user has set one. JAX reads it when it first uses a device."""
    if not os.environ.get(_OLDER_VARIABLE):
        os.environ.setdefault(FRACTION_VARIABLE, _WHOLE_CARD)
    elif os.environ.get(FRACTION_VARIABLE) == _WHOLE_CARD:  # JAX refuses to be given both names.
        del os.environ[FRACTION_VARIABLE]


def device_memory() -> tuple[int, int] | None:
    """The bytes in use on this host's first device, and the most that JAX may use there. None on a CPU."""
    import jax

    stats = jax.local_devices()[0].memory_stats() or {}
    return (stats["bytes_in_use"], stats["bytes_limit"]) if "bytes_limit" in stats else None


def memory_advice() -> str:
    """What JAX holds and may hold, and how to give it more. It is empty on a CPU."""
    try:
        memory = device_memory()
    except RuntimeError:
        return "JAX could not even start on it, so another process may hold it."
    if memory is None:
        return ""
    in_use, limit = memory
    variable = _OLDER_VARIABLE if os.environ.get(_OLDER_VARIABLE) else FRACTION_VARIABLE
    if os.environ.get(variable) == _WHOLE_CARD:
        advice = (
            f"It gets {SHARE_OF_CARD:.0%} of the card, if no other process is there and jspec is imported before JAX "
            "uses a device."
        )
    else:
        advice = f"{variable} sets that share of the card, and can be as high as {SHARE_OF_CARD}."
    return f"JAX holds {readable_size(in_use)} of the {readable_size(limit)} that it may use. {advice}"


def readable_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
