"""Build a corpus: check what is asked, claim the folder, and write until there is enough."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jspec.build import build_decoder
from jspec.common.console import progress, say, warn
from jspec.common.errors import JspecError, require
from jspec.core.protocols import FINAL_TAP, Taps
from jspec.corpus.config import LENGTHS, SAMPLING, CorpusConfig
from jspec.corpus.conversation import Conversations, Written
from jspec.corpus.features import storing_features
from jspec.corpus.local import LocalReplier
from jspec.corpus.ordering import Replier, in_order, sources
from jspec.corpus.served import ServerReplier
from jspec.data.corpus import Corpus
from jspec.data.corpus_folder import (
    HEADER_FILE,
    ShardWriter,
    failed_rows,
    part_name,
    read_samples,
    read_tally,
    shard_writer,
)
from jspec.data.prompt import sample_count
from jspec.data.prompt_store import PromptStore
from jspec.data.prompts import PromptSource, read_prompts
from jspec.data.sample_table import SampleTable
from jspec.data.tally import BadRows, Tally
from jspec.decode import Decoder
from jspec.devices.kernels import KernelName
from jspec.heads.eagle import default_taps
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.store import feature_cache
from jspec.identity import describe, describe_logits_function, for_settings, random_bits
from jspec.models.outline import Outline
from jspec.servers.client import Endpoint, Unavailable
from jspec.storage.files import PathLike, is_read_only, read_json
from jspec.storage.identity import ResultStore, algorithms, by_content, folder_of, is_same, without
from jspec.storage.migrations.corpora import FORMAT

_PATIENCE = 256  # A run gives up after this many consecutive rows with no sample.

Results = Iterator[tuple[int, Written]]  # Each with the index of its source.


def build_corpus(
    target: Outline,
    tokens: int | None = None,
    prompts: PromptSource | None = None,
    config: CorpusConfig | None = None,
    *,
    out: PathLike | None = None,
    batch_size: int | None = None,
    kernel: KernelName = "auto",
    feature_folder: PathLike | None = None,
    feature_taps: Taps | None = None,
    column: str | None = None,
    bad_rows: BadRows = "refuse",
    shard: tuple[int, int] = (0, 1),
    decoder: Decoder | None = None,
    endpoint: Endpoint | None = None,
    prefill_chunk: int | None = None,
    cache_tokens: int | None = None,
) -> Corpus:
    """Make text to train a head on. Whatever is left out or cut is counted by cause, and reported.

    Args:
        target: The model. Its layers are read only if it must write something.
        tokens: Stop once the replies hold this many tokens. None takes every prompt once.
        prompts: Whatever `load_prompts` takes. With none, the target writes the user's turns too.
        config: How samples are written.
        out: A folder to save samples in as they come. The same call then resumes, and more `tokens` extends it.
        batch_size: Samples written at once. The default is 32 on a CPU and 64 on a GPU.
        kernel: The back end of attention.
        feature_folder: Also store the target's features here. Training with the same folder need not run the target.
        feature_taps: The layers to store. The default is EAGLE-3's.
        column: As for `load_prompts`.
        bad_rows: As for `load_prompts`. It also covers rows that the chat template cannot take.
        shard: (i, n) writes part i of n, with its share of `tokens`. All n parts can write to one `out` at once.
        decoder: A decoder of `target` to write with, so that a drafter speeds it up.
        endpoint: A server that writes in the target's place.
        prefill_chunk: Prompt tokens per pass. The default is 32 on a CPU and 512 on a GPU. Long prompts gain from more.
        cache_tokens: The size of the engine's pool of pages. The default is what the batch can need and memory allows.

    Returns:
        The corpus, with any other parts that `out` holds so far.
    """
    config, (part, parts) = config or CorpusConfig(), shard
    require(tokens is None or tokens >= 1, f"tokens must be at least 1, not {tokens}.")
    require(parts >= 1 and 0 <= part <= parts, f"shard must be I/N, with I from 0 to N - 1, not {part}/{parts}.")
    require(tokens or prompts is not None, "Give prompts to reply to, or tokens for how much the target should write.")
    require(
        prompts is not None or not (config.own_prompts or config.keep_replies or column),
        "own_prompts, keep_replies and column need prompts.",
    )
    require(feature_folder is not None or feature_taps is None, "feature_taps need a feature_folder.")
    require(
        endpoint is None or (decoder, batch_size, prefill_chunk, cache_tokens, kernel) == (*[None] * 4, "auto"),
        "With an endpoint, the target does not write here. Give no drafter, batch_size, prefill_chunk, "
        "cache_tokens or kernel.",
    )
    require(
        decoder is None or (decoder.target is target and kernel == "auto"),
        "decoder must be for this target, and has its own kernel.",
    )
    decoder = None if decoder is None else for_settings(decoder, config.settings())
    taps = () if feature_folder is None else _taps_to_store(target, feature_taps)
    local = decoder or build_decoder(target, kernel="xla" if endpoint else kernel)
    part, wanted = part % parts, -(-tokens // parts) if tokens else math.inf

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(contextlib.closing(PromptStore()))
        if prompts is not None:
            say("Reading the prompts.")
            store = stack.enter_context(read_prompts(prompts, column, bad_rows, config.keep_replies))
            _check_use_of(store, config, endpoint or decoder)
        identity_of = functools.partial(_identity, target, store=store, parts=parts, decoder=decoder, endpoint=endpoint)
        defaulted = [name for name in LENGTHS if getattr(config, name) is None]
        config = _with_lengths(config, target, out, identity_of)
        conversations = Conversations(target, config, bad_rows)
        replier: Replier = (
            stack.enter_context(contextlib.closing(ServerReplier(endpoint, target, conversations.max_length)))
            if endpoint
            else LocalReplier(local, batch_size, prefill_chunk, conversations.max_length, cache_tokens, taps)
        )
        identity, settings = target.identity(), identity_of(config)
        folder = None if out is None else folder_of(out, HEADER_FILE, FORMAT, settings)
        header = {"settings": settings, "target": identity, "defaulted": defaulted}
        with shard_writer(folder, part_name(part, parts), header) as writer:
            if part == 0 and not writer.shards:
                writer.add(-1, [], store.skipped)  # The rows that reading skipped are stored once.
            if writer.tokens < wanted:
                begun = writer.next // (each := sample_count(config.samples))  # A part takes whole prompts.
                new = range(begun + (part - begun) % parts, sys.maxsize, parts)
                failed = {} if folder and is_read_only(folder) else failed_rows(writer.shards)
                writers = conversations.writers(sources(store, config, bool(tokens), new, writer.next, failed))
                if feature_folder is not None:
                    cache = feature_cache(feature_folder, LocalSource(target, conversations.max_length, local.kernel))
                    cache.reserve(int(wanted) - writer.tokens if tokens else 0, taps)
                    writers = ((index, storing_features(one, cache, taps)) for index, one in writers)
                results = in_order(replier, writers, wanted - writer.tokens, conversations.settings.max_new_tokens)
                if writer.is_finished and not config.own_prompts and 0 < len(store) <= new.start:
                    results = _if_the_server_is_up(results)
                unusable = _gather(results, writer, wanted, len(store) * each, each)
                require(writer.tokens or parts > 1, "\n".join(["No row gave a sample.", *unusable.lines()]))
    if tokens and writer.tokens < wanted:
        warn(f"The prompts ran out at {writer.tokens} of {wanted} tokens. Give more, or set own_prompts.")
    tally = Tally() if part == 0 else store.skipped
    tally.update(read_tally(writer.shards))
    which = "The corpus" if parts == 1 else f"Part {part} of {parts}"
    summary = f"{which} has {writer.tokens:,} supervised tokens in {sum(map(len, writer.shards)):,} samples."
    say("\n".join([summary if tally.counts else f"{summary} Nothing was left out or cut.", *tally.lines()]))
    return Corpus(read_samples(folder, quiet=True) if folder else SampleTable(writer.shards), identity)


def _with_lengths(
    config: CorpusConfig, target: Outline, out: PathLike | None, identity_of: Callable[[CorpusConfig], dict[str, Any]]
) -> CorpusConfig:
    """Lengths that are unset follow the target, unless this corpus is stored already with other defaults."""
    paths = [] if out is None else sorted(out.root.glob("*")) if isinstance(out, ResultStore) else [Path(out)]
    for path in paths:
        with contextlib.suppress(JspecError):  # It is no corpus yet.
            header = read_json(path / HEADER_FILE, FORMAT)
            unset = [name for name in header.get("defaulted", ()) if getattr(config, name) is None]
            as_stored = replace(config, **{name: header["settings"][name] for name in unset}).for_target(target)
            if is_same(header.get("settings"), identity_of(as_stored)):
                return as_stored
    return config.for_target(target)


def _if_the_server_is_up(results: Results) -> Results:
    """For a corpus that lacks only failed rows. It is finished, and may be used long after its server has gone."""
    try:
        yield from results
    except Unavailable as error:
        warn(f"The rows that failed before are still left out. {error}")


def _gather(results: Results, writer: ShardWriter, wanted: float, rows: int, samples_each: int) -> Tally:
    """Write until there are `wanted` tokens. It returns what was wrong with the last rows that gave no sample."""
    by_tokens, unusable, misses, first = wanted < math.inf, Tally(), 0, writer.next
    with progress(
        "Writing the corpus", *((int(wanted), writer.tokens) if by_tokens else (rows, writer.next))
    ) as update:
        for index, written in results:
            # Rows that fail again do not count, or they would keep every later run from the new ones.
            unusable, misses = (Tally(), 0) if written.samples else (unusable, misses + (index >= first))
            unusable.update(written.tally)
            if misses == _PATIENCE * samples_each:
                raise JspecError("\n".join([f"{_PATIENCE} consecutive rows gave no sample.", *unusable.lines()]))
            writer.add(index, written.samples, written.tally)
            update(writer.tokens if by_tokens else min(max(index + 1, first), rows))
            if writer.tokens >= wanted:
                break
    return unusable


def _check_use_of(store: PromptStore, config: CorpusConfig, way_to_write: object) -> None:
    require(not config.keep_replies or store.has_replies, "keep_replies is set, but no prompt has replies.")
    if not store.needs_replies and not config.own_prompts:
        idle = [name for name in (*SAMPLING, "samples") if getattr(config, name) != getattr(CorpusConfig, name)]
        for name in idle + ["An endpoint or a drafter"] * bool(way_to_write):
            warn(f"{name} has no effect, since every reply is kept from the prompts.")


def _taps_to_store(target: Outline, taps: Taps | None) -> Taps:
    taps = taps or tuple(tap for tap in default_taps(len(target.layers)) if 0 <= tap <= len(target.layers))
    target.check_taps(taps)
    return *taps, FINAL_TAP


def _identity(
    target: Outline,
    config: CorpusConfig,
    store: PromptStore,
    parts: int,
    decoder: Decoder | None,
    endpoint: Endpoint | None,
) -> dict[str, Any]:
    method = None
    if decoder is not None and not decoder.verifier.same_text:  # Its text depends on the drafter.
        described = by_content(describe(decoder))
        method = {key: described[key] for key in ("drafter", "verifier", "tree")}
    return {
        **asdict(config),
        "samples": None if config.samples == 1 else config.samples,
        "target": without(target.identity(), "name", "revision"),
        "prompts": store.hash.digest() if store else None,
        "dtype": None if endpoint else target.dtype.name,
        "parts": parts,
        "method": method,
        **(describe_logits_function(decoder) if decoder else {"logits_function": None}),
        "server": endpoint and (endpoint.model or True),
        **algorithms("sampling", "corpus", *(["kept_replies"] if config.keep_replies else [])),
        **random_bits(),
    }
