"""Recordings on disk: one plain run of the target, with its features, to replay drafters against."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.console import progress, say
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.engine import encode
from jspec.engine.features import FeatureEngine
from jspec.engine.methods import model_of, random_bits
from jspec.engine.requests import Sample
from jspec.errors import require
from jspec.evaluation.conversations import SampleKey, converse, key_of, longest_turns, turn_prompt
from jspec.evaluation.prompt_files import Prompt
from jspec.files import (
    PathLike,
    append_line,
    cache_home,
    locked,
    read_json,
    read_lines,
    readable_size,
    require_space,
    write_json,
    write_lines,
)
from jspec.identity import Fields, algorithms, digest, is_same, options_of, stored_identities
from jspec.migrations import first_layer_text
from jspec.models.model import Model
from jspec.protocols import Taps, select_taps, taps_of
from jspec.settings import Settings
from jspec.tensor_files import read_sound, write_checked

FORMAT_VERSION = 1
HEADER_FILE, SAMPLES_FILE = "recording.json", "samples.jsonl"


def _features_file(folder: Path, key: SampleKey) -> Path:
    return folder / "features" / f"{digest(key)}.safetensors"


def _features_of(folder: Path, sample: Sample) -> np.ndarray | None:
    rows = len(sample.prompt_ids) + len(sample.token_ids) - 1
    return read_sound(_features_file(folder, key_of(sample)), rows).get("features")


@dataclass(frozen=True)
class Recording:
    folder: Path
    samples: dict[SampleKey, Sample]
    recorded_taps: Taps
    taps: Taps  # Those that `lookup` returns.

    def lookup(self, key: SampleKey) -> tuple[list[int], np.ndarray]:
        sample = self.samples[key]
        features = np.zeros((0, 0))
        if self.taps and sample.token_ids:
            stored = _features_of(self.folder, sample)
            require(stored is not None, f"The recording {self.folder} was damaged while in use. Run the command again.")
            features = select_taps(stored, self.recorded_taps, self.taps)
        return sample.prompt_ids + sample.token_ids, features


def recordings_folder(folder: PathLike | None = None) -> Path:
    return cache_home() / "recordings" if folder is None else Path(folder)


@contextlib.contextmanager
def open_recording(
    decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig, folder: PathLike | None
) -> Iterator[Recording]:
    """The recording for this run, made or finished first if need be, and locked while it is in use."""
    root, taps, target = recordings_folder(folder), taps_of(decoder.drafter), model_of(decoder)
    identity, turns = _identity(decoder, prompts, settings, config), sum(prompt.turn_count for prompt in prompts)
    serving = (
        (path, tuple(stored["taps"]))
        for path, stored in stored_identities(root, HEADER_FILE, FORMAT_VERSION)
        # A recording with more taps than this drafter needs serves just as well.
        if set(taps) <= set(stored["taps"]) and _was_made_with(identity, path, stored, target, prompts)
    )
    path, recorded = next(serving, (root / f"{digest(identity)}-{digest(taps)[:6]}", taps))
    with locked(path, wait=True):
        notes = {"target": target.origin.name, "turns": turns}
        write_json(
            path / HEADER_FILE, {"format_version": FORMAT_VERSION, "settings": identity | {"taps": recorded}} | notes
        )
        samples = _sound_samples(path, has_features=bool(recorded))
        write_lines(path / SAMPLES_FILE, (sample.to_json() for sample in samples.values()))
        if len(samples) < turns:
            _record(path, decoder, recorded, prompts, settings, config, samples)
        yield Recording(path, samples, recorded, taps)


def _identity(decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig) -> Fields:
    target = model_of(decoder)
    run = {
        "dtype": target.dtype.name,
        "kernel": decoder.kernel,
        "device": jax.devices()[0].device_kind,
        "prompts": digest([replace(prompt, category=None, replies=()).identity() for prompt in prompts]),
        "settings": options_of(settings.ending_with(target.end_tokens)),
        "max_length": config.max_length,
        # In float32 these can only tip a near-tie, but in bfloat16 they change the text.
        "batching": None if target.dtype.name == "float32" else [config.batch_size, config.chunk],
    }
    return target.identity().without("name", "revision") | run | algorithms("sampling", "features") | random_bits()


def _was_made_with(
    identity: Fields, folder: Path, stored: dict[str, Any], target: Model, prompts: Sequence[Prompt]
) -> bool:
    if not isinstance(stored.get("config"), str):
        return is_same(stored, identity)
    # The first release hashed the config, and recorded too little of the tokenizer. Its samples show the rest.
    same_config = stored["config"] == digest(first_layer_text(target.layer_config))
    if not (same_config and is_same(stored, identity.without("config"))):
        return False
    samples, tokenizer = _sound_samples(folder, has_features=False), target.origin.tokenizer
    for prompt in prompts:
        turns = [samples[key] for turn in range(prompt.turn_count) if (key := (str(prompt.id), turn)) in samples]
        for place, sample in enumerate(turns):
            asked = encode(target, turn_prompt(prompt, [earlier.text or "" for earlier in turns[:place]]))
            written = tokenizer.decode_output(sample.token_ids) if tokenizer else ""
            if asked != sample.prompt_ids or not written.startswith(sample.text or ""):
                return False
    return True


def _sound_samples(folder: Path, has_features: bool) -> dict[SampleKey, Sample]:
    """Those whose row and features are whole. The others are recorded again."""
    samples = {}
    for row in read_lines(folder / SAMPLES_FILE, skip_damaged=True):
        with contextlib.suppress(TypeError):
            sample = Sample.from_json(row)
            if has_features and sample.token_ids and _features_of(folder, sample) is None:
                say(f"The features of prompt {sample.id!r} in {folder} are missing or damaged, and are made again.")
            else:
                samples[key_of(sample)] = sample
    return samples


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
                write_checked(_features_file(folder, key_of(sample)), {"features": request.features})
            append_line(folder / SAMPLES_FILE, sample.to_json())
            samples[key_of(sample)] = sample
            update(len(samples))


def list_recordings(folder: PathLike | None = None) -> list[dict[str, Any]]:
    found = []
    for path, _ in stored_identities(recordings_folder(folder), HEADER_FILE, FORMAT_VERSION):
        header, rows = read_json(path / HEADER_FILE), path / SAMPLES_FILE
        found.append({
            "folder": path,
            "target": header["target"],
            "taps": header["settings"]["taps"],
            "temperature": header["settings"]["settings"]["temperature"],
            "turns": header["turns"],
            "recorded": rows.read_bytes().count(b"\n") if rows.exists() else 0,
            "bytes": sum(file.stat().st_size for file in path.rglob("*") if file.is_file()),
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
