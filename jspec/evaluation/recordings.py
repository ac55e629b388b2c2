"""Recordings on disk: one plain run of the target, with its features, to replay drafters against."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jspec.console import progress, say
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.features import FeatureEngine
from jspec.engine.methods import describe, model_of
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import SampleKey, converse, key_of, longest_turns
from jspec.evaluation.prompt_files import Prompt
from jspec.files import (
    PathLike,
    append_line,
    cache_home,
    claim,
    digest,
    locked,
    read_json,
    readable_size,
    require_space,
    resume_lines,
)  # fmt: skip
from jspec.models.weights import open_safetensors, write_tensors
from jspec.protocols import Taps, select_taps, taps_of
from jspec.settings import Settings

FORMAT_VERSION = 1
HEADER_FILE, SAMPLES_FILE = "recording.json", "samples.jsonl"


def _features_file(folder: Path, key: SampleKey) -> Path:
    return folder / "features" / f"{digest(key)}.safetensors"


@dataclass(frozen=True)
class Recording:
    folder: Path
    samples: dict[SampleKey, Sample]
    recorded_taps: Taps
    taps: Taps  # Those that `lookup` returns.

    def lookup(self, key: SampleKey) -> tuple[list[int], np.ndarray]:
        sample = self.samples[key]
        features = np.zeros((0, 0))
        if self.taps:
            stored = open_safetensors(_features_file(self.folder, key))["features"].read()
            features = select_taps(stored, self.recorded_taps, self.taps)
        return sample.prompt_ids + sample.token_ids, features


def recordings_folder(folder: PathLike | None = None) -> Path:
    return cache_home() / "recordings" if folder is None else Path(folder)


@contextlib.contextmanager
def open_recording(
    decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig, folder: PathLike | None
) -> Iterator[Recording]:
    """The recording for this run, made or finished first if need be, and locked while it is in use."""
    root, taps, described = recordings_folder(folder), taps_of(decoder.drafter), describe(decoder)
    key = {name: described[name] for name in ("dtype", "kernel", "device")}
    key |= {name: value for name, value in described["target"].items() if name not in ("name", "revision")}
    key |= {
        "config": digest(repr(model_of(decoder).layer_config)),
        "prompts": digest([asdict(replace(prompt, category=None, replies=())) for prompt in prompts]),
        "settings": asdict(settings.ending_with(decoder.target.end_tokens)),
        "max_length": config.max_length,
        # In float32 these can only tip a near-tie, but in bfloat16 they change the text.
        "batching": None if described["dtype"] == "float32" else [config.batch_size, config.chunk],
    }
    # A recording with more taps than this drafter needs serves just as well.
    known = [read_json(path, FORMAT_VERSION) for path in sorted(root.glob(f"{digest(key)}-*/{HEADER_FILE}"))]
    recorded = next(
        (tuple(found["settings"]["taps"]) for found in known if set(taps) <= set(found["settings"]["taps"])), taps
    )
    path = root / f"{digest(key)}-{digest(recorded)[:6]}"
    with locked(path, wait=True):
        turns = sum(prompt.turn_count for prompt in prompts)
        claim(
            path / HEADER_FILE,
            FORMAT_VERSION,
            key | {"taps": recorded},
            target=described["target"]["name"],
            turns=turns,
        )
        samples = {key_of(sample): sample for sample in map(Sample.from_json, resume_lines(path / SAMPLES_FILE))}
        if len(samples) < turns:
            _record(path, decoder, recorded, prompts, settings, config, samples)
        yield Recording(path, samples, recorded, taps)


def _record(
    folder: Path, decoder: Decoder, taps: Taps, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig,
    samples: dict[SampleKey, Sample],
) -> None:  # fmt: skip
    target = model_of(decoder)
    tokens = sum(
        length
        for prompt in prompts
        for turn, length in enumerate(longest_turns(target, prompt, settings))
        if (str(prompt.id), turn) not in samples
    )
    size = tokens * (len(taps) * target.hidden_size * target.dtype.itemsize + 16)
    say(f"Recording the target in {folder}, which takes up to {readable_size(size)}.")
    require_space(folder, size, "The recording", "Choose another folder with --recordings, or use fewer prompts.")
    engine = FeatureEngine(decoder, config, taps)
    with progress("Recording", sum(prompt.turn_count for prompt in prompts), len(samples)) as update:
        for sample, request in converse(engine, prompts, settings, samples):
            if taps and request.features is not None:
                write_tensors(_features_file(folder, key_of(sample)), {"features": request.features})
            append_line(folder / SAMPLES_FILE, sample.to_json())
            samples[key_of(sample)] = sample
            update(len(samples))


def list_recordings(folder: PathLike | None = None) -> list[dict[str, Any]]:
    found = []
    for path in sorted(recordings_folder(folder).glob(f"*/{HEADER_FILE}")):
        header, rows = read_json(path, FORMAT_VERSION), path.with_name(SAMPLES_FILE)
        found.append({
            "folder": path.parent,
            "target": header["target"],
            "taps": header["settings"]["taps"],
            "temperature": header["settings"]["settings"]["temperature"],
            "turns": header["turns"],
            "recorded": rows.read_bytes().count(b"\n") if rows.exists() else 0,
            "bytes": sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file()),
        })  # fmt: skip
    return found


def clear_recordings(folder: PathLike | None = None) -> int:
    """Delete the recordings in a folder, and nothing else. Returns how many there were."""
    headers = sorted(recordings_folder(folder).glob(f"*/{HEADER_FILE}"))
    for header in headers:
        with locked(header.parent):
            header.with_name(SAMPLES_FILE).unlink(missing_ok=True)  # First, so no row outlives its features.
            shutil.rmtree(header.parent)
    return len(headers)
