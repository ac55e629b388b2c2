"""All that can change a decoder's results, as the plain values of a manifest."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jspec.core.protocols import Drafter, claims_lossless
from jspec.core.settings import Settings
from jspec.decode import Decoder
from jspec.devices.tuning_file import tuning_digest
from jspec.heads.head import Head
from jspec.models.weights import weights_digest
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import algorithms, label
from pallas_kernels.back_ends import name_in_identity


def for_settings(decoder: Decoder, settings: Settings) -> Decoder:
    """The decoder for a run whose requests all have these `settings`.

    Greedy requests have no noise to couple with, so coupling is left out of their program and their identity, unless
    the user asked for it.
    """
    if settings.temperature > 0 or decoder.notes.get("asked_to_couple"):
        return decoder
    return decoder.replace(shape=dataclasses.replace(decoder.shape, coupled=False))


def describe(decoder: Decoder, settings: Settings | None = None) -> dict[str, Any]:
    """Everything about a decoder that can change a result, or only what can under `settings`."""
    decoder = decoder if settings is None else for_settings(decoder, settings)
    shape, drafter, verifier, notes = decoder.shape, decoder.drafter, decoder.verifier, decoder.notes
    coupled = {"coupled": True} if shape.coupled else {}
    budget = {"node_budget": decoder.node_budget} if decoder.node_budget else {}
    return {
        "target": decoder.target.identity(),
        "drafter": {**_notes_of_drafter(decoder), **fingerprint(drafter), **_weights_of(drafter)},
        "verifier": {**notes["verifier"], **fingerprint(verifier), "lossless": claims_lossless(verifier)},
        "tree": {"depth": shape.depth, "width": shape.width, "nodes": shape.nodes, **coupled, **budget},
        **describe_logits_function(decoder),
        "dtype": decoder.target.dtype.name,
        "kernel": name_in_identity(decoder.kernel),
        "tuning": tuning_digest(decoder.tuning),
        "device": jax.devices()[0].device_kind,
        "mesh": decoder.mesh and dict(decoder.mesh.shape),
        "control_flow": decoder.control_flow,
        **algorithms(*_algorithms_of(decoder, settings)),
        **random_bits(),
    }


def describe_logits_function(decoder: Decoder) -> dict[str, Any]:
    """It changes the text, so recordings and corpora hold it too."""
    if decoder.logits_function is None:
        return {"logits_function": None}
    notes = decoder.notes.get("logits_function") or {}
    return {"logits_function": {**notes, "name": label(notes.get("name", "")), **fingerprint(decoder.logits_function)}}


def head_window(decoder: Decoder, max_length: int | None = None) -> int | None:
    """The window that the drafter's head was stored with, if a sample of `max_length` tokens can reach past it."""
    window = next(filter(None, (head.own_window for head in _heads_in(decoder.drafter))), None)
    return window if window and (max_length is None or max_length > window) else None


def _heads_in(drafter: Drafter) -> list[Head]:
    return [leaf for leaf in jax.tree.leaves(drafter, lambda node: isinstance(node, Head)) if isinstance(leaf, Head)]


def _notes_of_drafter(decoder: Decoder) -> dict[str, Any]:
    """A head's window of 0 only turns its own off, which `head_window` shows."""
    notes = decoder.notes["drafter"]
    if _heads_in(decoder.drafter) and notes["options"].get("window") == 0:
        return notes | {"options": notes["options"] | {"window": None}}
    return notes


def _weights_of(drafter: Drafter) -> dict[str, Any]:
    """Their hash, and whether another tool's config says which taps and norms they are for."""
    from_config = any(head.notes.get("layout_from_config") for head in _heads_in(drafter))
    return {"weights": weights_digest(drafter), "layout_from_config": from_config or None}


def _algorithms_of(decoder: Decoder, settings: Settings | None) -> Iterator[str]:
    """Only those that the run goes through, so that a change to another leaves its folder finished."""
    shape, drafter, temperature = decoder.shape, decoder.drafter, settings and settings.temperature
    yield from ("sampling", "decoding")
    if shape.coupled and temperature != 0:
        yield "coupling"
    # Budgets for each level change neither a chain nor a fixed tree.
    is_dynamic = shape.width > 1 and not (drafter.growth and drafter.growth.ignores_tokens)
    if shape.sampled and is_dynamic and not temperature and drafter.draws_children:
        yield "greedy_rejection"


def random_bits() -> dict[str, bool]:
    """JAX's one setting that changes the text of a seed."""
    return {"jax_threefry_partitionable": jax.config.values.get("jax_threefry_partitionable", True)}
