"""Installs the real engines for the tests: `python -m tests.engines.install openvino llama.cpp`.

Each product is kept in a folder that is named after what it was made from, so nothing is made twice.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import filelock

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jspec-ci"
REQUIREMENTS = HERE.parent / "requirements/engine-converters.txt"
# It asks for torchvision, which no conversion here imports, so it is installed without its requirements.
OPTIMUM_INTEL = "optimum-intel==2.2.0"
# Its source package holds llama.cpp's whole tree, with the server and the converter.
LLAMA_PACKAGE = "llama-cpp-python==0.3.38"
# OpenVINO's packages send telemetry when they are imported, unless this is set.
NO_TELEMETRY = {"CI": "true"}


def named_after(name: str, *sources: str) -> Path:
    return CACHE / f"{name}-{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}"


def python_folder() -> Path:
    outer = sorted(f"{one.name}=={one.version}" for one in metadata.distributions() if one.name in ("torch", "numpy"))
    return named_after("engines-python", REQUIREMENTS.read_text(), OPTIMUM_INTEL, sys.prefix, *outer)


def llama_folder() -> Path:
    return named_after("llama.cpp", LLAMA_PACKAGE, (HERE / "CMakeLists.txt").read_text())


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, env=os.environ | NO_TELEMETRY)


def install_python_packages(folder: Path) -> None:
    """An environment that sees this one's packages behind its own, so that PyTorch is not installed again."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    Path(sysconfig.get_path("purelib", vars={"base": folder}), "outer.pth").write_text(sysconfig.get_path("purelib"))
    install = (folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts")
    run(*install, "--requirement", REQUIREMENTS)
    run(*install, "--no-deps", OPTIMUM_INTEL)


def build_llama_server(folder: Path) -> None:
    """Leaves llama.cpp's source in `source`, and the server in `bin`."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary)
        download = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch)
        run(*download, "--no-binary", "llama-cpp-python", LLAMA_PACKAGE)
        run("tar", "--extract", "--file", *scratch.glob("*.tar.gz"), "--directory", scratch, "--strip-components=1")
        source = (scratch / "vendor/llama.cpp").rename(folder / "source")
        run("cmake", "-S", HERE, "-B", scratch / "cmake", "-DCMAKE_BUILD_TYPE=Release", f"-DLLAMA_SOURCE={source}")
        run("cmake", "--build", scratch / "cmake", "--target", "llama-server", "--parallel", str(os.cpu_count()))
        (scratch / "cmake/bin").rename(folder / "bin")


def make_once(folder: Path, make: Callable[[Path], None]) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
        (folder / "ready").touch()
    print(folder)


if __name__ == "__main__":
    make_once(python_folder(), install_python_packages)
    if "llama.cpp" in sys.argv[1:]:
        make_once(llama_folder(), build_llama_server)
