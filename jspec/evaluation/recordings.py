"""Recordings on disk: one plain run of the target, with its features, to replay drafters against."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.build import random_bits
from jspec.common.console import progress, say
from jspec.common.errors import require
from jspec.core.protocols import SampleKey, Taps, Target, select_taps, taps_of
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.features import feature_engine
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import converse, key_of, longest_turns, turn_ids
from jspec.models.checkpoint import digest_of_files, read_weights
from jspec.models.model import Model
from jspec.storage.files import (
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
from jspec.storage.identity import Fields, algorithms, digest, is_same, options_of, stored_identities
from jspec.storage.migrations.recordings import FORMAT, first_layer_text
from jspec.storage.tensor_files import read_sound, write_checked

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
    device: str  # Where the target ran.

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


def with_layers(target: Target) -> None:
    """Read the layers of a model that was loaded without them, since it now has to run."""
    if isinstance(target, Model):
        read_weights(target)


def recall_weights(target: Target, folder: PathLike | None) -> None:
    """A Hub commit's weights never change, so a recording of that commit spares downloading them to hash them."""
    if isinstance(target, Model) and target.origin.revision and not target.origin.has_layers:
        for path, stored in stored_identities(recordings_folder(folder), HEADER_FILE, FORMAT):
            same_commit = read_json(path / HEADER_FILE).get("revision") == target.origin.revision
            if same_commit and stored["dtype"] == target.dtype.name:
                digest_of_files(target, known=stored["weights"])


@contextlib.contextmanager
def open_recording(
    decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig, folder: PathLike | None
) -> Iterator[Recording]:
    """The recording for this run, made or finished first if need be, and locked while it is in use."""
    root, taps, target = recordings_folder(folder), taps_of(decoder.drafter), decoder.target
    identity, turns = _identity(decoder, prompts, settings, config), sum(prompt.turn_count for prompt in prompts)
    # A recording with more taps than this drafter needs serves just as well.
    known = [one for one in stored_identities(root, HEADER_FILE, FORMAT) if set(taps) <= set(one[1]["taps"])]
    own = next((one for one in known if _was_made_with(identity, *one, target, prompts)), None)
    if own is None and folder is not None and (brought := _brought_along(identity, known, turns, taps)):
        say(f"Using the recording {brought.folder}, which was made on {brought.device}.")
        yield brought
        return
    path, recorded = (own[0], tuple(own[1]["taps"])) if own else (root / f"{digest(identity)}-{digest(taps)[:6]}", taps)
    with locked(path, wait=True):
        notes = {"target": target.origin.name, "revision": target.origin.revision, "turns": turns}
        header = {"format_version": FORMAT.version, "settings": identity | {"taps": recorded}}
        write_json(path / HEADER_FILE, header | notes)
        samples = _sound_samples(path, has_features=bool(recorded))
        write_lines(path / SAMPLES_FILE, (sample.to_json() for sample in samples.values()))
        if len(samples) < turns:
            _record(path, decoder, recorded, prompts, settings, config, samples)
        yield Recording(path, samples, recorded, taps, identity["device"])


def _brought_along(identity: Fields, known: Sequence[tuple[Path, Any]], turns: int, taps: Taps) -> Recording | None:
    """A whole recording of this run from another kind of device. Its text is that device's, so it is never added to."""
    for path, stored in known:
        if stored["device"] != identity["device"] and is_same(stored, identity.without("device", "kernel", "batching")):
            samples = _sound_samples(path, has_features=bool(stored["taps"]))
            if len(samples) == turns:
                return Recording(path, samples, tuple(stored["taps"]), taps, stored["device"])
    return None


def _identity(decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig) -> Fields:
    target = decoder.target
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
    identity: Fields, folder: Path, stored: dict[str, Any], target: Target, prompts: Sequence[Prompt]
) -> bool:
    if not isinstance(stored.get("config"), str):
        return is_same(stored, identity)
    # The first release hashed the config, and recorded too little of the tokenizer. Its samples show the rest.
    same_config = stored["config"] == digest(first_layer_text(identity["config"]))
    if not (same_config and is_same(stored, identity.without("config"))):
        return False
    samples, tokenizer = _sound_samples(folder, has_features=False), target.origin.tokenizer
    for prompt in prompts:
        turns = [samples[key] for turn in range(prompt.turn_count) if (key := (str(prompt.id), turn)) in samples]
        for place, sample in enumerate(turns):
            asked = turn_ids(target, prompt, [earlier.text or "" for earlier in turns[:place]])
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
    target = decoder.target
    tokens = sum(
        min(length, config.max_length or length)
        for prompt in prompts
        for turn, length in enumerate(longest_turns(target, prompt, settings))
        if (str(prompt.id), turn) not in samples
    )
    size = tokens * (len(taps) * target.hidden_size * target.dtype.itemsize + 16)
    say(f"Recording the target in {folder}, which takes up to {readable_size(size)}.")
    require_space(folder, size, "The recording", "Choose another folder with --recordings, or use fewer prompts.")
    with_layers(target)
    engine = feature_engine(decoder, config, taps)
    say("The first prompts are slow, while the model compiles.")
    with progress("Recording", sum(prompt.turn_count for prompt in prompts), len(samples)) as update:
        for sample, request in converse(engine, prompts, settings, samples):
            if taps and request.features is not None:
                write_checked(_features_file(folder, key_of(sample)), {"features": request.features})
            append_line(folder / SAMPLES_FILE, sample.to_json())
            samples[key_of(sample)] = sample
            update(len(samples))


def list_recordings(folder: PathLike | None = None) -> list[dict[str, Any]]:
    found = []
    for path, _ in stored_identities(recordings_folder(folder), HEADER_FILE, FORMAT):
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
