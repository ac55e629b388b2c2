"""training.json, which says what the run in a folder is: its settings, its defaults, and whether it was extended."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jspec.common.console import say
from jspec.common.errors import JspecError, require
from jspec.common.sharding import on_any_host
from jspec.storage.files import PathLike, is_read_only, locked, read_json, write_json
from jspec.storage.identity import ResultStore, claim, folder_of, is_same, label, options_of, stored_identities, without
from jspec.storage.migrations.training import FORMAT
from jspec.training.checkpoints import FOLDER as CHECKPOINTS
from jspec.training.config import TrainConfig
from jspec.training.first_head import arch_config
from jspec.training.hosts import is_first_host
from jspec.training.recipes import Defaults

RUN_FILE = "training.json"
_FREE_TO_CHANGE = ("checkpoint_every", "validate_every", "tensorboard", "wandb", "feature_folder", "recipe")
_KNOWN_BY_CONTENT = ("init", "validation_prompts", "hidden_states")  # The identity has hashes of what they name.
_LENGTH = ("steps", "epochs")


def deciding_options(config: TrainConfig, defaults: Defaults, has_init: bool) -> dict[str, Any]:
    """The options that the trained head depends on. A head to start from brings its own `arch_options`."""
    options = without(options_of(config), *_FREE_TO_CHANGE, *_KNOWN_BY_CONTENT, "arch_options")
    options |= {"arch": label(config.arch), "loss": config.loss and label(config.loss)}
    if has_init:
        return options
    asked, recorded = arch_config(config), defaults.recorded_arch_options
    is_as_recorded = recorded is not None and arch_config(dataclasses.replace(config, arch_options=recorded)) == asked
    return options | {"arch_options": recorded if is_as_recorded else options_of(asked)}


def stored_defaults(out: PathLike | None, given: TrainConfig, inputs: dict[str, str]) -> Defaults | None:
    """Those of the run in `out` that began with these options, and these hashes of its `inputs`, if there is one."""
    may_differ, has_init = () if isinstance(out, ResultStore) else _LENGTH, "first_weights" in inputs
    for header in _headers_in(out):
        stored = header.get("defaults", {}).get(given.recipe or "auto")
        # Defaults depend on the options beside them, so they do not serve once one of those is taken away.
        if stored and set(header["given"]) <= set(_names_given(given, has_init)):
            with contextlib.suppress(JspecError):  # They may not go with an option that is new.
                defaults = Defaults(**stored)
                # Some heads fix `unroll` themselves, so it is left to the full comparison, when the run is claimed.
                asked = without(deciding_options(defaults.fill(given), defaults, has_init), "unroll", *may_differ)
                if is_same(header["settings"], asked | inputs):
                    return defaults
    return None


def stored_first_weights(out: PathLike | None) -> set[str]:
    """The hashes of the heads from which the runs in `out` began."""
    return {header.get("settings", {}).get("first_weights") for header in _headers_in(out)} - {None}


def _headers_in(out: PathLike | None) -> list[dict[str, Any]]:
    if isinstance(out, ResultStore):
        folders = [folder for folder, _ in stored_identities(out.root, RUN_FILE, FORMAT)]
    else:
        folders = [Path(out)] if out is not None and Path(out, RUN_FILE).exists() else []
    return [read_json(folder / RUN_FILE, FORMAT) for folder in folders]


def _names_given(config: TrainConfig, has_init: bool) -> list[str]:
    can_be_unset = (one.name for one in dataclasses.fields(TrainConfig) if one.default is None)
    names = {name for name in can_be_unset if getattr(config, name) is not None} - {*_FREE_TO_CHANGE, *_LENGTH}
    return sorted(names | {f"arch.{name}" for name in config.arch_options} | ({"init"} if has_init else set()))


@dataclass(frozen=True)
class RunFolder:
    path: Path
    is_finished: bool
    extended_from: list[int]
    """The steps that it had before each extension."""

    def mark_finished(self) -> None:
        """Until this, the head in the folder is that of the run before it was extended."""
        header = read_json(self.path / RUN_FILE, FORMAT)
        if header.pop("extending", False):
            write_json(self.path / RUN_FILE, header)


@contextlib.contextmanager
def run_folder(
    out: PathLike, settings: dict[str, Any], given: TrainConfig, defaults: Defaults, steps_per_epoch: float
) -> Iterator[RunFolder]:
    """Hold the folder of the run with these `settings`. One that differs only by having fewer steps is extended."""

    def steps_in(settings: dict[str, Any]) -> int:
        return math.ceil(settings["epochs"] * steps_per_epoch) if settings.get("epochs") else settings.get("steps") or 0

    folder = folder_of(out, RUN_FILE, FORMAT, settings)
    path, head_file = folder / RUN_FILE, folder / "config.json"
    before = read_json(path, FORMAT).get("settings", {}) if path.exists() else settings
    is_longer = steps_in(settings) > steps_in(before)
    length = {name: (before if is_longer else settings).get(name) for name in _LENGTH}
    with _claimed(path, settings | length):
        stored = read_json(path, FORMAT)
        header: dict[str, Any] = {
            "given": _names_given(given, has_init="arch_options" not in settings),
            "defaults": {given.recipe or "auto": dataclasses.asdict(defaults)},
        }
        header |= stored
        if is_longer:
            header["settings"] = stored["settings"] | {name: settings[name] for name in _LENGTH}
        if is_longer and (head_file.exists() or any(folder.glob(f"{CHECKPOINTS}/*"))):
            require(
                not steps_in(before) or any(folder.glob(f"{CHECKPOINTS}/*")),
                f"{folder} cannot be extended, since its {CHECKPOINTS} are gone. Give it as init, with another out.",
            )
            say(f"Extending {folder} from {steps_in(before)} steps to {steps_in(settings)}.")
            header |= {"extending": True, "extended_from": [*stored.get("extended_from", []), steps_in(before)]}
        is_finished = head_file.exists() and not header.get("extending")
        on_any_host(0)  # Every host has read the header before it changes.
        if header != stored and is_first_host() and not (is_finished and is_read_only(folder)):
            write_json(path, header)
        yield RunFolder(folder, is_finished, header.get("extended_from", []))


@contextlib.contextmanager
def _claimed(path: Path, settings: dict[str, Any]) -> Iterator[None]:
    """The first host locks and claims the folder of `path`. If it cannot, every host stops."""
    with contextlib.ExitStack() as stack:
        try:
            if is_first_host():
                stack.enter_context(locked(path.parent))
                claim(path, FORMAT, settings)
        except (JspecError, OSError):
            on_any_host(True)
            raise
        require(not on_any_host(False), f"The first host cannot use {path.parent}, and says why.")
        require(not on_any_host(not path.exists()), f"Every host must see the same folder {path.parent}.")
        yield
