"""Write one small file of every stored kind, with the jspec of a release. Its imports are those of 99d429a.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python THIS_FILE NEW_FOLDER

It uses that checkout's test helpers. Paths in the files are relative to NEW_FOLDER, so that tests can copy it anywhere.
"""

# ruff: noqa: E402, I001
import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

CHECKOUT, OUT = Path.cwd(), Path(sys.argv[1]).resolve()
os.environ |= {"JSPEC_CACHE": str(OUT / "cache")}
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(CHECKOUT / ".jax_cache")

import jspec
from jspec.cli import main
from jspec.devices import tuning_file
from jspec.training.log import MetricsLog
from pallas_kernels.tree_attention.blocks import Blocks, Problem
from pallas_kernels.tree_attention.tuning import Tuned
from tests.support.models import random_head, write_model, write_tokenizer

COMMANDS = json.loads(Path(__file__).with_name("commands.json").read_text())
LINES = COMMANDS["every release"] | COMMANDS["99d429a"]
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
chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "a big cab"}]
Path("chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
Path("experiment.toml").write_text(EXPERIMENT)
for line in LINES.values():
    assert main(line.split()) == 0, line
with stopped(MetricsLog, "add", 3):
    assert main(LINES["head"].replace("--out head", "--out unfinished-head").split()) == 130
with stopped(jspec.Request, "sample", 2):
    assert main(LINES["results"].replace("--out results", "--out unfinished-results").split()) == 130
target = jspec.load_target("target")
jspec.export_head(head := random_head(target), target, "speculators", "export")
jspec.save_head(head, "exported-head")
tuning_file.add_tuning(Tuned(Problem("pallas", "float32", 64, 1, 4, 1024), Blocks(16, 32, 3, 4), 1e-5))
shutil.move(tuning_file.tuning_file(), "tuning.json")
shutil.move("cache/recordings", "experiment-recordings")
for folder in ("cache", *Path().glob("**/checkpoints")):
    if "unfinished" not in str(folder):
        shutil.rmtree(folder)
for path in (*OUT.rglob(".lock"), *OUT.rglob("*.png")):
    path.unlink()
for path in OUT.rglob("commit_success.txt"):  # orbax notes the folder's absolute path there.
    path.write_text("")
