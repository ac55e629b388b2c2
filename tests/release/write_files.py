"""Write one small file of every stored kind, and a list of the public surface, with the jspec of a release.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python THIS_FILE NEW_FOLDER

It uses that checkout's test helpers. Paths in the files are relative to NEW_FOLDER, so that tests can copy it anywhere.
"""

# ruff: noqa: E402
import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

CHECKOUT, OUT = Path.cwd(), Path(sys.argv[1]).resolve()
os.environ |= {"JSPEC_CACHE": str(OUT / "cache"), "COLUMNS": "300"}
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CHECKOUT / ".jax_cache")

import jspec
from jspec.cli import COMMANDS, main
from jspec.engine import kernels
from jspec.models.weights import weights_digest
from jspec.training.log import MetricsLog
from pallas_kernels.tree_attention.blocks import Blocks, Problem
from pallas_kernels.tree_attention.tuning import Tuned
from tests.support.models import random_head, write_model, write_tokenizer

LINES = json.loads(Path(__file__).with_name("commands.json").read_text())
METHOD_FLAGS = ["", "--drafter eagle+ngram --verifier typical", "--drafter model"]
EXPERIMENT = """target = "target"
prompts = "prompts.jsonl"
max_new_tokens = 8
drafter = ["eagle", "ngram"]

[corpus]
tokens = 40
max_new_tokens = 12
max_length = 64

[train]
steps = 2
unroll = 2
batch_tokens = 64
arch_options.taps = [0, 1, 2]
"""


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in listed]


def surface(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)} if callable(value) else {"value": value}
    own = [cls for cls in value.__mro__ if cls.__module__.startswith("jspec")]
    members = {name: member for cls in reversed(own) for name, member in vars(cls).items()}
    names = [name for name in members if not name.startswith("_") or name in ("__init__", "__call__")]
    called = {name for name in names if inspect.isroutine(one := getattr(value, name, None)) and callable(one)}
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    methods = {
        name: parameters(getattr(value, name)) for name in sorted(called) if "_no_init" not in repr(members[name])
    }
    return {"methods": methods, "attributes": sorted({*names, *fields} - called)}


def flags(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
    return sorted(set(re.findall(r"(?:^│ |, )(--[a-z][\w.-]*\w)", text.getvalue(), re.MULTILINE)))


@contextlib.contextmanager
def stopped(owner, name, after):
    """Ctrl-C arrives once `owner.name` has been called `after` times."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        if len(calls) == after:
            raise KeyboardInterrupt
        calls.append(None)
        return original(*args, **kwargs)

    setattr(owner, name, counted)
    yield
    setattr(owner, name, original)


OUT.mkdir()
os.chdir(OUT)
write_model(Path("target"), hidden_size=16, intermediate_size=16, head_dim=8)
write_tokenizer(Path("target"))
rows = [{"question_id": "a", "turns": ["hi", "ok"], "category": "qa"}, {"turns": ["a big cab"]}, {"prompt_ids": [6, 7]}]
Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
Path("experiment.toml").write_text(EXPERIMENT)
for line in LINES.values():
    assert main(line.split()) == 0, line
with stopped(MetricsLog, "add", 3):
    assert main(LINES["head"].replace("--out head", "--out unfinished-head").split()) == 130
with stopped(jspec.Request, "sample", 2):
    assert main(LINES["results"].replace("--out results", "--out unfinished-results").split()) == 130
line = "bench --limit 1 --max-new-tokens 32 --nodes 8 --no-baseline --out with-shipped-head"
assert main(line.split()) == 0
target = jspec.load_target("target")
jspec.export_head(head := random_head(target, taps=(1, 2, 2), norm_logits=False), target, "specforge", "export")
jspec.save_head(head, "exported-head")
kernels.add_tuning(Tuned(Problem("pallas", "float32", 64, 1, 4, 1024), Blocks(16, 32, 3, 4), 1e-5))
shutil.move(kernels.tuning_file(), "tuning.json")
shutil.move("cache/recordings", "experiment-recordings")
for folder in ("cache", "head/checkpoints", *Path("experiment").glob("heads/*/checkpoints")):
    shutil.rmtree(folder)
for path in (*OUT.rglob(".lock"), *OUT.rglob("*.png")):
    path.unlink()
for path in OUT.rglob("commit_success.txt"):  # orbax notes the folder's absolute path there.
    path.write_text("")

Path("plugins").mkdir()
for page in CHECKOUT.glob("docs/*.md"):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page.read_text(), re.DOTALL):
        Path("plugins", name).write_text(code)
lines = [f"{command} {more}".strip() for command in ("generate", "bench", "audit") for more in METHOD_FLAGS]
found = {
    "target_weights": weights_digest(target),
    "names": {name: surface(getattr(jspec, name)) for name in jspec.__all__},
    "flags": {line: flags(*line.split()) for line in (*COMMANDS, *lines, "train --arch eagle1")},
}
Path("surface.json").write_text(re.sub(r"\n {5,}|\n {4}(?=\])", " ", json.dumps(found, indent=1)) + "\n")
