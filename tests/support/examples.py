"""Run the examples of a page of the docs.

A block whose first line is `# NAME.py`, `# NAME.toml` or `# NAME.jsonl` is saved under that name. One that follows
`<!-- not run: REASON -->` is skipped.
"""

import re
import shlex
from pathlib import Path
from unittest import mock

import jspec
from jspec.cli import main
from tests.support.stand_ins import shrunk

BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


def examples_of(page):
    """The kind and the code of each."""
    return [
        (kind, code)
        for skipped, kind, code in BLOCK.findall(page.read_text())
        if kind in ("python", "sh", "toml", "jsonl") and not skipped
    ]


@mock.patch.dict(jspec.FAMILIES)  # An example may add its own.
def run_examples(examples):
    """In the current folder, with smaller budgets."""
    namespace = {}
    for kind, code in examples:
        if name := re.match(r"# (\w+\.(?:py|toml|jsonl))\n", code):
            Path(name[1]).write_text(shrunk(code).partition("\n")[2])
        elif kind == "sh":
            for line in shrunk(code).replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "jspec" and main(arguments) == 0, line
        else:
            exec(shrunk(code), namespace)
