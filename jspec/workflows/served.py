"""Measure a running server's acceptance, by jspec's definition."""

import contextlib
import itertools
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from jspec.common.console import progress, say, warn
from jspec.common.errors import JspecError, require
from jspec.common.options import flat_fields, to_flat
from jspec.common.versions import version_of
from jspec.core.protocols import SampleKey
from jspec.core.settings import Settings
from jspec.data.encoding import encode
from jspec.data.prompt import Prompt, for_each_sample, sample_id
from jspec.data.prompts import PromptSource, load_prompts
from jspec.data.turn import Reply, Turn
from jspec.engine.prompting import next_turn_ids
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import all_keys, check_prompts, key_of
from jspec.evaluation.evaluate import PROGRESS_FILE, claim_run, describe_prompts, describe_samples
from jspec.evaluation.idle_options import warn_of_copies
from jspec.evaluation.measures import Measures, with_scores
from jspec.evaluation.results import RUN_FILE, Results, write_results
from jspec.evaluation.scorers import Scorer
from jspec.models.loading import load_target
from jspec.models.target import Target
from jspec.models.text_stream import TextStream
from jspec.servers.acceptance import REQUEST_FIELDS, rounds_in
from jspec.servers.client import Endpoint
from jspec.servers.connect import connect
from jspec.servers.pool import Pool
from jspec.servers.probes import PROBES, Mark, change_between, mark_of, probe
from jspec.servers.server import Server
from jspec.storage.files import PathLike, append_line, locked, read_json, read_lines, resume_lines, write_json
from jspec.storage.identity import label, options_of, without
from jspec.storage.migrations.results import FORMAT
from jspec.workflows.options import PromptFile, Run

_OF_THE_TARGET = ("target", "system", "chat_template", "thinking")
_OF_THE_PROMPTS = ("limit", "subset", "spread", "category", "samples", *flat_fields(PromptFile))
# Every other option of a `Run` says how jspec decodes, and a server cannot obey it.
SHARED_OPTIONS = (*_OF_THE_TARGET, *_OF_THE_PROMPTS, *flat_fields(Settings), "generation_config", "scorer")
# Any other setting is refused, so that a new one is never ignored.
_OBEYED_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty", "seed", "max_new_tokens", "end_tokens")
_WAYS_OUT = {
    "stop": "A server finds stop strings after it has counted its rounds. Use end_tokens",
    "logprobs": "A server's log-probabilities are not recorded. Use a local run for those",
    "truncate": "Prompts are not cut for a server. Give it a longer context",
}


def bench_server(run: Run, given: Collection[str], endpoint: Endpoint, out: PathLike) -> Results:
    """`given` are the options of `run` that the user typed."""
    refused = [name for name in flat_fields(Run) if name in given and name not in SHARED_OPTIONS]
    require(
        not refused,
        f"A server cannot obey {', '.join('--' + name.replace('_', '-') for name in refused)}: its drafter, tree and "
        "precision are set when it starts. Leave that out, or run without --endpoint.",
    )
    values = to_flat(run) | {"target": run.model.name}
    prompts, options = run.load_prompts(), {name: values[name] for name in SHARED_OPTIONS}
    target = run.model.load_target(layers=False)
    return evaluate_server(
        endpoint, target, prompts, run.settings, out=out, options=options, scorer=values["scorer"], samples=run.samples
    )


def evaluate_server(
    endpoint: Endpoint | str,
    target: Target | PathLike,
    prompts: PromptSource,
    settings: Settings | None = None,
    *,
    out: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    scorer: str | Scorer | None = None,
    samples: int | None = None,
) -> Results:
    """Measure the acceptance of a running vLLM, SGLang or llama-server, as `evaluate` measures jspec's own.

    Args:
        endpoint: The server, or its URL. It must have been started with its drafter.
        target: The model that it serves, or its name. Only the tokenizer, template and sizes are read.
        prompts: Whatever `load_prompts` takes.
        settings: Sampling and stopping. `stop`, `logprobs` and `truncate` are refused.
        out: A folder to save the results in. A run that was cut short goes on, and failed samples are tried again.
            A folder that was begun with another model, head or tree is refused.
        options: Anything to note in the manifest.
        scorer: As in `evaluate`.
        samples: As in `evaluate`. Each is a request with a seed of its own.

    Returns:
        The samples and their metrics, with no speed. A sample's `rounds` are empty if the server reports only their
        number, which is then its `round_count`.
    """
    loaded, settings, measures = load_prompts(prompts), settings or Settings(), Measures(scorer=cast(Any, scorer))
    for name, value in without(options_of(settings), *_OBEYED_SETTINGS).items():
        way_out = _WAYS_OUT.get(name, "Leave it out, or use a local run")
        require(value == getattr(type(settings), name), f"{name} cannot be used with an endpoint. {way_out}.")
    measures.check(loaded, replay=False)
    wanted = for_each_sample(loaded, samples)
    warn_of_copies(settings, samples)
    target = target if isinstance(target, Target) else load_target(target, layers=False)
    check_prompts(target, loaded, settings, None)
    endpoint = Endpoint(endpoint) if isinstance(endpoint, str) else endpoint
    server = connect(endpoint, target.origin, target.hidden_size, target.vocab_size)
    require(
        server.kind in REQUEST_FIELDS, "This server is not vLLM, SGLang or llama-server, so it reports no acceptance."
    )
    server.check_settings(settings)
    encoded = (encode(target.origin, prompt) for prompt in loaded)
    probes = probe(server, encoded, 1 if out is None else PROBES, settings.max_new_tokens)
    described = _describe(server, probes, loaded, settings) | {"scorer": measures.identity(loaded)["scorer"]}
    described["samples"] = describe_samples(samples)
    notes: dict[str, Any] = {"versions": {"jspec": version_of("jspec")}, "options": options, "in_training_corpus": []}

    with contextlib.ExitStack() as stack:
        folder, done = None if out is None else Path(out), list[Sample]()
        if folder is not None:
            stack.enter_context(locked(folder))
            earlier = Results.load(folder) if claim_run(folder, described) else None
            _require_same_server(folder, [mark_of(server, reply) for reply in probes], earlier is not None)
            done = [sample for sample in earlier.samples if sample.ok] if earlier is not None else []
            if earlier is not None and len(done) == len(earlier.samples):
                say(f"{folder} is already finished.")
                return earlier
            done += map(Sample.from_json, resume_lines(folder / PROGRESS_FILE))
        drawn = _samples(server, target, wanted, settings, done, folder and folder / PROGRESS_FILE)
        if found_scorer := measures.find_scorer():
            drawn = with_scores(drawn, loaded, found_scorer, target.tokenizer)
        results = Results(drawn, described | notes)
        if folder is not None:
            write_results(results, folder)
            (folder / PROGRESS_FILE).unlink(missing_ok=True)
    say(f"Finished: {results!r}")
    return results


def _require_same_server(folder: Path, marks: list[Mark], has_results: bool) -> None:
    """A folder with no sample yet takes this server's `marks`. Any other must have been begun with the like."""
    header = read_json(folder / RUN_FILE, FORMAT)
    if not has_results and not any(read_lines(folder / PROGRESS_FILE)):
        write_json(folder / RUN_FILE, header | {"probes": marks})
    elif change := change_between(header.get("probes", []), marks):
        raise JspecError(f"Since {folder} was begun, the server has got {change}. Restore it, or use another folder.")


def _describe(server: Server, probes: Sequence[Reply], prompts: Sequence[Prompt], settings: Settings) -> dict[str, Any]:
    """The manifest. The `probes` show whether the server reports acceptance, and what it tells of its drafter."""
    origin, tokenizer = server.origin, server.origin.tokenizer
    told = max((part for reply in probes for part in rounds_in(server, reply)), key=lambda part: part.count)
    text = {"tokenizer": "digest", "chat_template": "template", "system": "system", "thinking": "thinking"}
    return {
        "server": {"kind": server.kind, "model": label(server.model)},
        "target": origin.describe()
        | {"end_tokens": origin.end_tokens}
        | {key: tokenizer and getattr(tokenizer, name) for key, name in text.items()},
        "drafter": {"name": server.kind, "options": {"method": told.method} if told.method else {}},
        "verifier": {"name": server.kind, "lossless": None},
        "tree": told.tree,
        "prompts": describe_prompts(prompts),
        "settings": options_of(settings),
    }


def _samples(
    server: Server, target: Target, prompts: Sequence[Prompt], settings: Settings, finished: Sequence[Sample],
    journal: Path | None,
) -> list[Sample]:  # fmt: skip
    order = all_keys(prompts)
    done = {key_of(sample): sample for sample in finished}
    with progress("Asking the server", len(order), len(done)) as update:
        for sample in _converse(server, target, prompts, settings, done):
            done[key_of(sample)] = sample
            if not sample.ok:
                warn(f"Turn {sample.turn} of prompt {sample.id!r} failed and stays out of the metrics. {sample.error}")
            elif journal:
                append_line(journal, sample.to_json())
            update(len(done))
    samples = [done[key] for key in order]
    require(any(sample.ok for sample in samples), f"The server finished no sample. {samples[0].error}")
    return samples


def _converse(
    server: Server, target: Target, prompts: Sequence[Prompt], settings: Settings, done: Mapping[SampleKey, Sample]
) -> Iterator[Sample]:
    """Yield each turn that is not in `done`, which the caller adds it to. A turn after a failed one fails too."""
    ready, running = deque(prompts), dict[Turn, Prompt]()
    with contextlib.closing(Pool(server, REQUEST_FIELDS[server.kind])) as pool:

        def submit(turn: Turn, prompt: Prompt) -> None:
            running[turn] = prompt
            pool.submit(turn)

        while ready or running:
            if ready and len(running) < pool.capacity:
                prompt = ready.popleft()
                earlier = [done[key] for key in all_keys([prompt]) if key in done]
                if len(earlier) == prompt.turn_count:
                    continue
                try:
                    id = sample_id(prompt.id, prompt.sample_index)
                    submit(Turn(id, len(earlier), next_turn_ids(target, prompt, earlier), settings), prompt)
                except JspecError as error:
                    yield _failed(prompt, len(earlier), [], str(error))
                    ready.appendleft(prompt)
                continue
            for turn, reply in pool.finished():
                prompt = running.pop(turn)
                limit = turn.settings.max_new_tokens
                if sum(len(server.read(response)[0]) for response in reply.responses) > len(reply.ids):
                    if len(reply.ids) < limit:
                        # The server ran past an end token, and counted those rounds too. A limit stops it there.
                        submit(replace(turn, settings=replace(settings, max_new_tokens=len(reply.ids))), prompt)
                        continue
                    reply = Reply.failed(f"it wrote more than the {limit} tokens that were asked for")
                elif reply.was_cut and limit < settings.max_new_tokens:
                    reply = Reply.failed("it ran past an end token, and wrote other tokens when it was asked again")
                yield _sample(server, prompt, turn, reply)
                ready.appendleft(prompt)


def _failed(prompt: Prompt, turn: int, ids: list[int], error: str) -> Sample:
    return Sample(
        prompt.id, turn, prompt.category, ids, [], None, "error", [], error=error, sample_index=prompt.sample_index
    )


def _sample(server: Server, prompt: Prompt, turn: Turn, reply: Reply) -> Sample:
    if reply.failure:
        return _failed(prompt, turn.number, turn.ids, f"The server gave no usable reply: {reply.failure}")
    reason: Any = "length" if reply.was_cut else "stop"
    sample = Sample(
        prompt.id,
        turn.number,
        prompt.category,
        turn.ids,
        reply.ids,
        reply.text,
        reason,
        [],
        sample_index=prompt.sample_index,
    )
    parts = rounds_in(server, reply)  # The prefill of each later part is a round of one token.
    if all(part.lengths is not None for part in parts):
        sample = replace(sample, rounds=[length for part in parts for length in (1, *(part.lengths or ()))][1:])
    else:
        sample = replace(sample, round_count=sum(1 + part.count for part in parts) - 1)
    if reply.text is None:
        return sample
    stream = TextStream(server.tokenizer)
    for token in reply.ids:
        stream.add(token)
    token_ends = [*stream.ends[:-1], len(reply.text)]
    text_ends = [token_ends[last] for last in itertools.accumulate(sample.rounds, initial=0)]
    return replace(sample, token_ends=token_ends, text_ends=None if sample.round_count else text_ends)
