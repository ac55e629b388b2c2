"""Add a diagnosis to a finished run."""

from dataclasses import replace

import numpy as np

from jspec.common.console import progress
from jspec.core.protocols import SampleKey
from jspec.core.settings import Settings
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.evaluation.conversations import key_of
from jspec.evaluation.findings import Findings
from jspec.evaluation.replay import Lookup
from jspec.evaluation.rereading import reread
from jspec.evaluation.results import Results
from jspec.evaluation.survey import survey


def diagnosed(
    results: Results, decoder: Decoder, settings: Settings, config: EngineConfig, recorded: Lookup | None,
    everywhere: bool,
) -> Results:  # fmt: skip
    """Covers every sample that is `recorded`. A live run has its traced samples read by the target again."""
    traced = {(str(trace["id"]), trace["turn"]) for trace in results.traces}
    samples = {key_of(one): one for one in results.samples if one.ok and one.rounds}
    samples = {key: sample for key, sample in samples.items() if recorded or key in traced}
    if not samples:
        return results
    logprobs = {key: sample.logprobs for key, sample in samples.items()}

    def from_target(key: SampleKey) -> tuple[list[int], np.ndarray]:
        features, own = reread(decoder, samples[key], config)
        logprobs[key] = own.tolist()
        return samples[key].prompt_ids + samples[key].token_ids, features

    findings, rows = Findings(decoder), {}
    with progress("Diagnosing", len(samples)) as update:
        lookup = recorded or from_target
        for sample, stops in survey(decoder, list(samples.values()), lookup, settings, config, everywhere):
            rows[key_of(sample)] = findings.add(sample, stops)
            update(len(rows))
    details = [rows[key] | {"logprobs": logprobs[key]} for key in samples]
    traces = [
        trace | {"causes": rows.get((str(trace["id"]), trace["turn"]), {}).get("causes")} for trace in results.traces
    ]
    return replace(results, traces=traces, details=details, findings=findings.totals(traces))
