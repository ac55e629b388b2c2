"""Builds the C++ back end with the package. Everything else is in pyproject.toml."""

import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("pallas_kernels/native")
native = runpy.run_path(str(FOLDER / "build.py"))  # Importing its package would need JAX.


class BuildLibrary(build_ext):
    """One source is compiled once for each instruction set, which setuptools' own command cannot do."""

    def run(self) -> None:
        try:
            native["build_library"](FOLDER if self.inplace else self.build_lib / FOLDER)
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"The C++ back end was not built, so XLA will run. `jspec doctor` says what to do. {error}")

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(native["library_name"]()))


library = Extension("pallas_kernels.native.library", list(map(str, native["sources"]())), optional=True)
setup(ext_modules=[library], cmdclass={"build_ext": BuildLibrary})
