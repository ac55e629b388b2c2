"""jspec against real engines: python -m experiments.engines SPEC_BENCH DFLASH_HEAD OUT [ENGINE]

Each engine is converted and started by the scripts that `jspec export --for` writes, and measured by
`jspec bench --endpoint`. jspec's side replays one recording. `make test-engines` installs the engines. What is
finished in OUT is not done again. These commands give a DFlash head that accepts something, though not the
table's own, which was trained on 8,192 draft tokens and then given the whole vocabulary:

    jspec corpus --prompts OTHER_PROMPTS --tokens 12000 --max-new-tokens 64 --max-length 256 --out corpus
    jspec train --corpus corpus --arch dflash --arch.block-size 4 --arch.layers 2 --arch.taps 2 15 27 \\
        --sampled-vocab 2048 --steps 100 --batch-tokens 1024 --optimizer muon --out DFLASH_HEAD
"""

import json
import shutil
import sys
from pathlib import Path

from tabulate import tabulate

from jspec.cli import main
from tests.engines.running import convert, serving

prompts, dflash_head, out = sys.argv[1], sys.argv[2], Path(sys.argv[3])
BENCH = ["bench", "--prompts", prompts, "--subset", "24", "--max-new-tokens", "64"]
# The head, its tree, and the engines that can run that tree.
CASES = {
    "EAGLE-3, chain of 4": ("shipped", "--depth 4 --width 1 --nodes 5", ["openvino", "llama.cpp"]),
    "EAGLE-3, tree of 16": ("shipped", "--depth 4 --width 4 --nodes 16", ["openvino"]),
    "DFlash, chain of 3": (dflash_head, "--depth 3 --width 1 --nodes 4", ["openvino", "llama.cpp"]),
}


def jspec(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def samples_in(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def rounds_of(sample):
    """llama-server gives only their number."""
    return sample.get("round_count") or len(sample["rounds"])


def serve_and_measure(head, tree, engine, folder):
    export = folder.with_name(f"{folder.name}-export")
    shutil.rmtree(export, ignore_errors=True)
    jspec("export", head, "--for", engine, "--dtype", "float32", *tree.split(), "--out", export)
    convert(export)
    with serving(export) as port:
        jspec(*BENCH, "--endpoint", f"http://127.0.0.1:{port}", "--out", folder)
    shutil.rmtree(export)


def compared(ours, theirs):
    """Counted here from the samples, by jspec's definition: tokens after the first, over rounds."""
    pairs = list(zip(samples_in(ours), samples_in(theirs), strict=True))
    assert all((one["id"], one["turn"]) == (other["id"], other["turn"]) for one, other in pairs)
    rounds = [sum(rounds_of(sample) for sample in side) for side in zip(*pairs, strict=True)]
    tokens = [sum(len(sample["token_ids"]) - 1 for sample in side) for side in zip(*pairs, strict=True)]
    own, served = (count / passes for count, passes in zip(tokens, rounds, strict=True))
    other_tokens = [one["id"] for one, other in pairs if one["token_ids"] != other["token_ids"]]
    other_rounds = [one["id"] for one, other in pairs if rounds_of(one) != rounds_of(other)]
    return {
        "Same tokens": f"{len(pairs) - len(other_tokens)} of {len(pairs)}",
        "Same number of rounds": f"{len(pairs) - len(other_rounds)} of {len(pairs)}",
        "Rounds: engine, jspec": f"{rounds[1]}, {rounds[0]}",
        "Acceptance length: engine, jspec": f"{served:.3f}, {own:.3f}",
        "Difference": f"{served / own - 1:+.2%}",
        "Prompts that differ": " ".join(map(str, dict.fromkeys(other_tokens + other_rounds))),
    }


rows = []
for number, (name, (head, tree, engines)) in enumerate(CASES.items()):
    engines = [engine for engine in engines if engine in (sys.argv[4:] or engines)]
    local = out / f"{number}-jspec"
    if not (local / "summary.json").exists():
        jspec(*BENCH, "--draft", head, "--dtype", "float32", *tree.split(), "--replay", "--out", local)
    for engine in engines:
        served = out / f"{number}-{engine}"
        if not (served / "summary.json").exists():
            serve_and_measure(head, tree, engine, served)
        rows.append({"Engine": engine, "Head and tree": name, **compared(local, served)})
(out / "results.md").write_text(table := tabulate(rows, "keys", "github", disable_numparse=True) + "\n")
print(table)
