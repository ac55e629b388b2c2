"""Fail if folders import each other in a circle, even for type annotations alone.

import-linter orders the packages. It cannot see a circle between a package and a folder inside it.
"""

import graphlib
import itertools
import sys
from collections import defaultdict
from pathlib import Path

import grimp

ROOTS = "jspec", "pallas_kernels"


def folder_of(module: str) -> str:
    """A module at the top, such as jspec.decode, stands for itself."""
    parent = module.rpartition(".")[0]
    return module if parent in ROOTS or Path(*module.split(".")).is_dir() else parent


graph = grimp.build_graph(*ROOTS, cache_dir=None)
imports: dict[str, dict[str, str]] = defaultdict(dict)  # For each pair of folders, one import that joins them.
for module in sorted(graph.modules):
    for imported in graph.find_modules_directly_imported_by(module):
        # jspec/__init__.py has the version, and loads the public names only when they are used.
        if folder_of(imported) not in (folder_of(module), "jspec"):
            imports[folder_of(module)][folder_of(imported)] = f"{module} imports {imported}"
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    circle = error.args[1][::-1]
    steps = "".join(f"\n  {imports[one][other]}" for one, other in itertools.pairwise(circle))
    sys.exit(f"These folders import each other in a circle:{steps}")
