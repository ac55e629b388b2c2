"""The shell scripts that convert, serve and measure an export."""

import shlex
from dataclasses import dataclass

from jspec.core.tree import TreeShape
from jspec.deploy.engines.support import Support
from jspec.heads.head import Head
from jspec.models.origin import Origin, pinned_name

_HOST, _PORT = "127.0.0.1", "${PORT:-8000}"
ON_LOOPBACK = f'--host {_HOST} --port "{_PORT}"'
_DOWNLOAD = """target=$(python - {name} {revision} <<'END'
import sys
from huggingface_hub import snapshot_download

patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
print(snapshot_download(sys.argv[1], revision=sys.argv[2], allow_patterns=patterns))
END
)"""


@dataclass(frozen=True)
class Deployment:
    """All that an engine's commands depend on."""

    head: Head
    origin: Origin  # The target's.
    support: Support
    tree: TreeShape

    @property
    def is_float32(self) -> bool:
        return bool(self.head.dtype == "float32")

    @property
    def target_name(self) -> str:
        """A Hugging Face name, or an absolute path."""
        return self.origin.bare_name if self.origin.revision else str(self.origin.folder.absolute())

    @property
    def revision_flag(self) -> str:
        return f" --revision {shlex.quote(self.origin.revision)}" if self.origin.revision else ""

    def find_target(self) -> str:
        """A command that sets $target to the target's folder."""
        name = shlex.quote(self.target_name)
        if self.origin.revision is None:
            return f"target={name}"
        return _DOWNLOAD.format(name=name, revision=shlex.quote(self.origin.revision))


def script(purpose: str, *commands: str, start: str = 'cd -- "$(dirname -- "$0")"') -> str:
    """It finds its own folder, so that the export can be moved to another machine."""
    return "\n".join(["#!/bin/sh", f"# {purpose}", "set -eu", start, *commands, ""])


def serving_script(*parts: str) -> str:
    """`parts` are the server's command, already quoted, a line at a time."""
    purpose = "Serves the target with this head, on this machine alone. Further arguments go to the server."
    return script(purpose, "exec " + " \\\n    ".join([*parts, f'{ON_LOOPBACK} "$@"']))


def measuring_script(deployment: Deployment) -> str:
    target, tree = pinned_name(deployment.target_name, deployment.origin.revision), deployment.tree
    bench = f"jspec bench --target {shlex.quote(target)}"
    shape = f"--depth {tree.depth} --width {tree.width} --nodes {tree.nodes}"
    return script(
        "Compares the running server with jspec, prompt by prompt. Arguments, such as --prompts, go to both benches.",
        "out=${OUT:-$here/results}",
        f'{bench} --draft "$here" --dtype {deployment.head.dtype} {shape} --no-baseline --out "$out/local" "$@"',
        f'{bench} --endpoint "http://{_HOST}:{_PORT}" --out "$out/served" "$@"',
        'jspec report "$out/local" "$out/served" --out "$out/report"',
        start='here=$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)',  # The user's own relative paths still hold.
    )
