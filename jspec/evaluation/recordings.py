"""Recordings on disk: one plain run of the target, with its features, to replay drafters against."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.build import random_bits
from jspec.common.console import progress, say
from jspec.common.errors import JspecError, require
from jspec.core.protocols import SampleKey, Taps, Target, select_taps, taps_of
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.features import feature_engine
from jspec.engine.requests import Sample
from jspec.evaluation.conversations import converse, key_of, longest_turns, next_turn_ids, turn_ids
from jspec.models.checkpoint import layer_checksums, read_weights, source_of_layers
from jspec.models.model import Model
from jspec.storage.files import (
    LOCK_NAME,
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

HEADER_FILE, SAMPLES_FILE, CHECKSUMS_FILE = "recording.json", "samples.jsonl", "checksums.json"
_FOLDER_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{6}")
_FEATURES_NAME = re.compile(r"(\.\d+\.tmp\.)?[0-9a-f]{16}\.safetensors")  # Whole, or left half written by a crash.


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
        source = source_of_layers(target)
        for path in sorted(recordings_folder(folder).glob(f"*/{CHECKSUMS_FILE}")):
            with contextlib.suppress(JspecError):  # A damaged file costs only the download.
                if (stored := read_json(path)).get("source") == source:
                    layer_checksums(target, known=stored["layers"])
                    return


def _recordings_in(folder: PathLike | None) -> list[tuple[Path, dict[str, Any]]]:
    """Each one's folder and identity. Another program's recording.json is passed over."""
    found = stored_identities(recordings_folder(folder), HEADER_FILE, FORMAT)
    return [(path, stored) for path, stored in found if isinstance(stored, dict) and {"weights", "taps"} <= {*stored}]


@contextlib.contextmanager
def open_recording(
    decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig, folder: PathLike | None
) -> Iterator[Recording]:
    """The recording for this run, made or finished first if need be. A finished one is only read, with no lock."""
    root, taps, target = recordings_folder(folder), taps_of(decoder.drafter), decoder.target
    identity, turns = _identity(decoder, prompts, settings, config), sum(prompt.turn_count for prompt in prompts)
    # A recording with more taps than this drafter needs serves just as well.
    known = [one for one in _recordings_in(root) if set(taps) <= set(one[1]["taps"])]
    own = [one for one in known if _was_made_with(identity, *one, target, prompts)]
    # One from another kind of device has that device's text, so it is used only whole, and is never added to.
    anywhere = identity.without("device", "kernel", "batching")
    brought = [one for one in known if one[1]["device"] != identity["device"] and _is_same(one[1], anywhere)]
    for path, stored in own or (brought if folder is not None else ()):
        if len(samples := _usable_samples(path, bool(stored["taps"]), target, prompts)) == turns:
            if not own:
                say(f"Using the recording {path}, which was made on {stored['device']}.")
            yield Recording(path, samples, tuple(stored["taps"]), taps, stored["device"])
            return
    path = own[0][0] if own else root / f"{digest(identity)}-{digest(taps)[:6]}"
    recorded = tuple(own[0][1]["taps"]) if own else taps
    with locked(path, wait=True):
        header = FORMAT.header(settings=identity | {"taps": recorded}, target=target.origin.name, turns=turns)
        write_json(path / HEADER_FILE, header)
        if isinstance(target, Model) and target.origin.revision:
            write_json(path / CHECKSUMS_FILE, {"source": source_of_layers(target), "layers": layer_checksums(target)})
        samples = _usable_samples(path, bool(recorded), target, prompts)
        if unusable := len(_sound_samples(path, has_features=False)) - len(samples):
            say(f"{unusable} turns in {path} are damaged or out of date, and are made again.")
        write_lines(path / SAMPLES_FILE, (sample.to_json() for sample in samples.values()))
        if len(samples) < turns:
            _record(path, decoder, recorded, prompts, settings, config, samples)
        yield Recording(path, samples, recorded, taps, identity["device"])


def _is_same(stored: dict[str, Any], identity: Fields) -> bool:
    """A user's own model code must have been recorded. A finished header is never rewritten, so no edit would show."""
    configs = stored.get("config"), identity.get("config")
    then, now = (config.get("own_parts") if isinstance(config, dict) else None for config in configs)
    return is_same(stored, identity) and then == now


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
        return _is_same(stored, identity)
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


def _usable_samples(
    folder: Path, has_features: bool, target: Target, prompts: Sequence[Prompt]
) -> dict[SampleKey, Sample]:
    """Each conversation, as far as its turns are sound and were asked as they would be now."""
    sound, usable = _sound_samples(folder, has_features), {}
    for prompt in prompts:
        earlier: list[Sample] = []
        while (sample := sound.get((str(prompt.id), len(earlier)))) and _was_asked(sample, target, prompt, earlier):
            usable[key_of(sample)] = sample
            earlier.append(sample)
    return usable


def _was_asked(sample: Sample, target: Target, prompt: Prompt, earlier: Sequence[Sample]) -> bool:
    if not sample.ok:  # It has no text to replay.
        return True
    ids = next_turn_ids(target, prompt, earlier)
    return len(ids) == len(sample.prompt_ids) + sample.truncated if sample.truncated else ids == sample.prompt_ids


def _sound_samples(folder: Path, has_features: bool) -> dict[SampleKey, Sample]:
    """Those whose row and features are whole. The others are recorded again."""
    samples = {}
    for row in read_lines(folder / SAMPLES_FILE, skip_damaged=True):
        with contextlib.suppress(TypeError):
            sample = Sample.from_json(row)
            if not (has_features and sample.token_ids and _features_of(folder, sample) is None):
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
    for path, _ in _recordings_in(folder):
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
    with_headers = (header.parent for header in recordings_folder(folder).glob(f"*/{HEADER_FILE}"))
    # One whose header is damaged is known by its folder's name.
    paths = {path for path, _ in _recordings_in(folder)} | {
        one for one in with_headers if _FOLDER_NAME.fullmatch(one.name)
    }
    for path in sorted(paths):
        with locked(path):
            features = [file for file in path.glob("features/*") if _FEATURES_NAME.fullmatch(file.name)]
            # The rows go first, so that none outlives its features.
            for file in (path / SAMPLES_FILE, *features, path / CHECKSUMS_FILE, path / HEADER_FILE, path / LOCK_NAME):
                file.unlink(missing_ok=True)
        for emptied in (path / "features", path):
            with contextlib.suppress(OSError):  # It holds files of the user's.
                emptied.rmdir()
    return len(paths)
