"""Compiles the C++. It needs only Python's own library, since setup.py runs it before anything is installed."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-pthread")
_NEON: dict[str, tuple[str, ...]] = {"neon": ()}
# Plainest first: the linker keeps the first copy of an inline function, which every processor must be able to run.
_VECTOR_PATHS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {"portable": (), "avx2": ("-mavx2", "-mfma"), "avx512": ("-mavx512f", "-mfma")},
    "aarch64": _NEON,
    "arm64": _NEON,
}


def sources() -> list[Path]:
    return sorted([*FOLDER.glob("*.cc"), *FOLDER.glob("*.h"), *FOLDER.glob("xla/*.h"), FOLDER / "build.py"])


def library_name() -> str:
    """It holds a hash of the sources, so a library that was built from others is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources())).hexdigest()
    return f"library-{platform.machine()}-{digest[:16]}.so"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compile_program(main: Path, out: Path, command: Sequence[str], machine: str = platform.machine()) -> None:
    """Link `main` with the operations. `command` is the compiler, with any flags of the caller's."""
    units: list[tuple[Path, tuple[str, ...]]] = [(main, ()), (FOLDER / "paths.cc", ()), (FOLDER / "threads.cc", ())]
    for name, flags in _VECTOR_PATHS.get(machine, {"portable": ()}).items():
        units.append((FOLDER / "operations.cc", (f"-DRUN=run_{name}", *flags)))

    def run(*arguments: object) -> None:
        subprocess.run([*command, *map(str, arguments)], check=True)

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".building-") as work, ThreadPoolExecutor() as pool:
        objects = [Path(work, f"{index}.o") for index in range(len(units))]
        list(pool.map(lambda unit, to: run(*unit[1], f"-I{FOLDER}", "-c", unit[0], "-o", to), units, objects))
        run(*objects, *(["-shared"] if out.suffix == ".so" else []), "-o", Path(work, out.name))
        os.replace(Path(work, out.name), out)  # Two environments may install one checkout at the same moment.


def build_library(folder: Path = FOLDER) -> Path:
    """Put the library in `folder`, unless it is there, and delete those that other sources gave."""
    library = folder / library_name()
    if not library.exists():
        compile_program(FOLDER / "handler.cc", library, [*compiler(), *FLAGS])
    for other in set(folder.glob(f"library-{platform.machine()}-*.so")) - {library}:
        other.unlink(missing_ok=True)
    return library


if __name__ == "__main__":
    print(build_library())
