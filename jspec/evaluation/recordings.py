"""Recordings on disk: one plain run of the target, with its features, to replay drafters against."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jspec.build import plain
from jspec.common.console import progress, say
from jspec.common.errors import JspecError
from jspec.common.memory import readable_size
from jspec.core.protocols import SampleKey, Taps, select_taps
from jspec.core.settings import Settings
from jspec.data.prompt import Prompt, sample_key
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.features import engine_with_features
from jspec.engine.prompting import next_turn_ids
from jspec.engine.requests import Request, Sample
from jspec.evaluation.conversations import converse, key_of, longest_turns
from jspec.evaluation.outside_replies import replies_from
from jspec.evaluation.replay import recorded_taps
from jspec.hidden_states.checks import check_source
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.outside import OutsideSource
from jspec.hidden_states.source import Source
from jspec.hidden_states.store import FeatureStore, delete_store, read_sound
from jspec.identity import describe_logits_function, random_bits
from jspec.models.checkpoint import Checkpoint, checksum_inputs, layer_checksums, loaded
from jspec.models.model import Model
from jspec.models.target import Target
from jspec.storage.files import (
    LOCK_NAME,
    PathLike,
    append_line,
    cache_home,
    locked,
    read_json,
    read_lines,
    require_space,
    write_json,
    write_lines,
)
from jspec.storage.identity import NOT_RECORDED, algorithms, digest, options_of, stored_identities, without
from jspec.storage.migrations.recordings import FORMAT, features_by_sample, is_same_recording
from pallas_kernels.back_ends import name_in_identity

HEADER_FILE, SAMPLES_FILE, CHECKSUMS_FILE = "recording.json", "samples.jsonl", "checksums.json"
_FOLDER_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{6}")


@dataclass
class Recording:
    folder: Path
    store: FeatureStore
    recorded_taps: Taps
    taps: Taps  # Those that `lookup` returns.
    device: str  # Where the target ran.
    samples: dict[SampleKey, Sample]

    def lookup(self, key: SampleKey) -> tuple[list[int], np.ndarray]:
        sample = self.samples[key]
        features = self._features(sample, self.taps)
        if features is None:
            raise JspecError(f"The recording {self.folder} was damaged while in use. Run the command again.")
        return sample.prompt_ids + sample.token_ids, features

    def without_features(self) -> list[list[int]]:
        """The tokens of the samples whose features are missing or damaged."""
        samples = (one for one in self.samples.values() if self._features(one, self.recorded_taps) is None)
        return [sample.prompt_ids + sample.token_ids for sample in samples]

    def _features(self, sample: Sample, taps: Taps) -> np.ndarray | None:
        if not (taps and sample.token_ids):
            return np.zeros((0, 0))
        ids = sample.prompt_ids + sample.token_ids
        if stored := read_sound(features_by_sample(self.folder, key_of(sample)), len(ids) - 1):
            return select_taps(stored["features"], self.recorded_taps, taps)
        return self.store.get(ids, taps)


def recordings_folder(folder: PathLike | None = None) -> Path:
    return cache_home() / "recordings" if folder is None else Path(folder)


def import_checksums(target: Target, folder: PathLike | None) -> None:
    """Take the checksums of a checkpoint's layers from a recording, so that its hash needs no download."""
    if isinstance(target, Checkpoint) and target.origin.revision:  # A Hub commit's files never change.
        for path in sorted(recordings_folder(folder).glob(f"*/{CHECKSUMS_FILE}")):
            with contextlib.suppress(JspecError):  # A damaged file costs only the download.
                if (stored := read_json(path)).get("source") == checksum_inputs(target.shapes):
                    layer_checksums(target.shapes, known=stored["layers"])


def _recordings_in(folder: PathLike | None) -> list[tuple[Path, dict[str, Any]]]:
    """Each one's folder and identity. Another program's recording.json is passed over."""
    found = stored_identities(recordings_folder(folder), HEADER_FILE, FORMAT)
    return [(path, stored) for path, stored in found if isinstance(stored, dict) and {"weights", "taps"} <= {*stored}]


@contextlib.contextmanager
def open_recording(
    decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig, folder: PathLike | None,
    outside: OutsideSource | None = None,
) -> Iterator[Recording]:  # fmt: skip
    """The recording for this run, made or finished first if need be. A finished one is only read, with no lock."""
    root, taps, target = recordings_folder(folder), recorded_taps(decoder), decoder.target
    identity, turns = _identity(decoder, prompts, settings, config), sum(prompt.turn_count for prompt in prompts)
    identity |= {"hidden_states": outside and without(outside.identity(), "layers")}
    source: Source = outside or LocalSource(target, config.max_length, decoder.kernel)

    def read(path: Path, stored: dict[str, Any]) -> Recording:
        store, samples = FeatureStore(path / "features", source, target.dtype), _usable_samples(path, target, prompts)
        return Recording(path, store, tuple(stored["taps"]), taps, stored["device"], samples)

    def is_same_run(path: Path, identity: dict[str, Any]) -> bool:
        if not is_same_recording(known[path], identity):
            return False
        # Where the header does not say how the tokenizer worked, the samples have to show that it is the same.
        is_vague = known[path].get("tokenizer_steps") == NOT_RECORDED
        return not is_vague or _usable_samples(path, target, prompts) == _stored_samples(path)

    # A recording with more taps than this drafter needs serves just as well.
    known = {path: stored for path, stored in _recordings_in(root) if set(taps) <= set(stored["taps"])}
    own = [path for path in known if is_same_run(path, identity)]
    # One from another kind of device has that device's text, so it is used only whole, and is never added to.
    anywhere = without(identity, "device", "kernel", "batching")
    foreign = [path for path, stored in known.items() if stored["device"] != identity["device"] and folder is not None]
    for path in own or [path for path in foreign if is_same_run(path, anywhere)]:
        if len((recording := read(path, known[path])).samples) == turns and not recording.without_features():
            if not own:
                say(f"Using the recording {path}, which was made on {recording.device}.")
            yield recording
            return
    path = own[0] if own else root / f"{digest(identity)}-{digest(taps)[:6]}"
    identity = identity | {"taps": known[path]["taps"] if own else taps}
    with locked(path, wait=True):
        write_json(path / HEADER_FILE, FORMAT.header(settings=identity, target=target.origin.name, turns=turns))
        model = target.shapes if isinstance(target, Checkpoint) else target
        if outside is None and isinstance(model, Model) and model.origin.revision:
            write_json(path / CHECKSUMS_FILE, {"source": checksum_inputs(model), "layers": layer_checksums(model)})
        recording = read(path, identity)
        if unusable := len(_stored_samples(path)) - len(recording.samples):
            say(f"{unusable} turns in {path} are out of date, and are made again.")
        write_lines(path / SAMPLES_FILE, (sample.to_json() for sample in recording.samples.values()))
        if len(recording.samples) < turns:
            _record(recording, decoder, prompts, settings, config, outside)
        if missing := recording.without_features():
            samples = recording.samples.values()
            check_source(source, [(one.prompt_ids + one.token_ids, len(one.prompt_ids)) for one in samples])
            with progress("Recording features", len(missing)) as update:
                for done, _ in enumerate(recording.store.add(missing, recording.recorded_taps), start=1):
                    update(done)
        yield recording


def _identity(decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig) -> dict[str, Any]:
    target = decoder.target
    run = {
        "dtype": target.dtype.name,
        "kernel": name_in_identity(decoder.kernel),
        "device": jax.devices()[0].device_kind,
        "prompts": digest([replace(prompt, category=None, replies=()).identity() for prompt in prompts]),
        "settings": options_of(settings.ending_with(target.end_tokens)),
        "max_length": config.max_length,
        **describe_logits_function(decoder),
        # In float32 these can only tip a near-tie, but in bfloat16 they change the text.
        "batching": None if target.dtype.name == "float32" else [config.batch_size, config.chunk],
    }
    return without(target.identity(), "name", "revision") | run | algorithms("sampling", "features") | random_bits()


def _usable_samples(folder: Path, target: Target, prompts: Sequence[Prompt]) -> dict[SampleKey, Sample]:
    """Each conversation, up to its first turn that is missing or out of date."""
    stored, usable = _stored_samples(folder), {}
    for prompt in prompts:
        earlier: list[Sample] = []
        while (sample := stored.get(sample_key(prompt, len(earlier)))) and _is_current(sample, target, prompt, earlier):
            usable[key_of(sample)] = sample
            earlier.append(sample)
    return usable


def _is_current(sample: Sample, target: Target, prompt: Prompt, earlier: Sequence[Sample]) -> bool:
    """Whether the target would be given the same ids now, and its reply would have the same text."""
    if not sample.ok:  # It has no text to replay.
        return True
    ids, tokenizer = next_turn_ids(target, prompt, earlier), target.origin.tokenizer
    if tokenizer and not tokenizer.decode_output(sample.token_ids).startswith(sample.text or ""):
        return False
    return len(ids) == len(sample.prompt_ids) + sample.truncated if sample.truncated else ids == sample.prompt_ids


def _stored_samples(folder: Path) -> dict[SampleKey, Sample]:
    """A damaged line is left out, so its sample is recorded again."""
    samples = {}
    for line in read_lines(folder / SAMPLES_FILE, skip_damaged=True):
        with contextlib.suppress(TypeError, AttributeError):  # It lacks a field, or is no object.
            sample = Sample.from_json(line)
            samples[key_of(sample)] = sample
    return samples


def _record(
    recording: Recording, decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig,
    outside: OutsideSource | None,
) -> None:  # fmt: skip
    """Decode the turns that the recording lacks."""
    target, folder, samples = decoder.target, recording.folder, recording.samples
    tokens = sum(
        min(length, config.max_length or length)
        for prompt in prompts
        for turn, length in enumerate(longest_turns(target, prompt, settings))
        if sample_key(prompt, turn) not in samples
    )
    size = tokens * (len(recording.recorded_taps) * target.hidden_size * target.dtype.itemsize + 16)
    say(f"Recording the target in {folder}, which takes up to {readable_size(size)}.")
    require_space(folder, size, "The recording", "Choose another folder with --recordings, or use fewer prompts.")

    def store(request: Request, features: np.ndarray) -> None:
        recording.store.put(request.prompt_ids + request.token_ids, recording.recorded_taps, features)

    if outside is None:
        engine = engine_with_features(loaded(plain(decoder)), config, recording.recorded_taps, store)
        made = (sample for sample, _ in converse(engine, prompts, settings, samples))
        say("The first prompts are slow, while the model compiles.")
    else:
        made = replies_from(outside, prompts, settings, config.max_length or target.max_positions, samples)
    with progress("Recording", sum(prompt.turn_count for prompt in prompts), len(samples)) as update:
        for sample in made:
            features_by_sample(folder, key_of(sample)).unlink(missing_ok=True)  # They are of the text that it replaces.
            append_line(folder / SAMPLES_FILE, sample.to_json())
            samples[key_of(sample)] = sample
            update(len(samples))


def list_recordings(folder: PathLike | None = None) -> list[dict[str, Any]]:
    found = []
    for path, identity in _recordings_in(folder):
        header = read_json(path / HEADER_FILE)
        found.append({
            "name": path.name,
            "target": header["target"],
            "taps": str(identity["taps"]),
            "temperature": identity["settings"]["temperature"],
            "turns": f"{len(_stored_samples(path))}/{header['turns']}",
            "size": readable_size(sum(file.stat().st_size for file in path.rglob("*") if file.is_file())),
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
            delete_store(path / "features")
            for name in (SAMPLES_FILE, CHECKSUMS_FILE, HEADER_FILE, LOCK_NAME):
                (path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It holds files of the user's.
            path.rmdir()
    return len(paths)
