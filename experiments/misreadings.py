"""Break the shipped head's files in five ways, and see whether `measure_misreadings` names each, and blames no other.

    python experiments/misreadings.py

The head keeps its 12,288 lowest ids, as in `jspec generate` on a CPU. That is quicker, and with all its tokens
`load_head` already refuses a map of ids. It exits with 1 if a verdict is wrong.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tabulate import tabulate

import jspec
from jspec.evaluation.misreadings import measure_misreadings


def taps_numbered_by_output(config, tensors):
    config["jspec"]["options"]["taps"] = [tap - 1 for tap in config["jspec"]["options"]["taps"]]


def wrong_norm_flag(config, tensors):
    config["jspec"]["options"]["norm_logits"] = False


def lost_rope_base(config, tensors):
    del config["rope_theta"]


def interleaved_rope(config, tensors):
    for name in [name for name in tensors if "q_proj" in name or "k_proj" in name]:
        halves = tensors[name].reshape(-1, 2, config["head_dim"] // 2, tensors[name].shape[1])
        tensors[name] = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(tensors[name].shape)


def ids_in_the_vocabulary_map(config, tensors):
    tensors["d2t"] = tensors["d2t"] + np.arange(len(tensors["d2t"]))
    tensors.pop("t2d", None)


def sound(config, tensors):
    pass


EXPECTED = {
    sound: None,
    taps_numbered_by_output: "taps one layer later: [1, 15, 27]",
    wrong_norm_flag: "norm_logits on",
    lost_rope_base: "RoPE base 1e+09",
    interleaved_rope: "RoPE on neighbouring channels",
    ids_in_the_vocabulary_map: "vocabulary map holds ids",
}


def main():
    target = jspec.load_target(dtype="float32")
    options, rows, is_right = {"draft": "shipped@2", "draft_vocab": 12_288}, [], []
    shipped = jspec.build_decoder(target, "eagle", drafter_options=options).drafter.head
    for damage in EXPECTED:
        with tempfile.TemporaryDirectory() as name:
            config_file, weights_file = Path(name, "config.json"), Path(name, "model.safetensors")
            jspec.save_head(shipped, name)
            config, tensors = json.loads(config_file.read_text()), load_file(weights_file)
            damage(config, tensors)
            config_file.write_text(json.dumps(config))
            save_file(tensors, weights_file)
            found = measure_misreadings(name, target)
        print(f"{damage.__name__}\n{found}", file=sys.stderr)
        stored = (found.finalists or found.readings)[0]
        cause, row = (
            found.cause,
            [damage.__name__.replace("_", " "), f"{stored.acceptance_length:.2f}"],
        )
        if cause:
            row += [cause.name, f"{cause.acceptance_length:.2f}", "{:+.2f} to {:+.2f}".format(*cause.interval)]
        rows.append(row if cause else [*row, "none"])
        is_right.append((cause and cause.name) == EXPECTED[damage])
    headers = ["Head", "Acceptance length", "Cause named", "When read so", "95% interval of the gain"]
    print(f"{found.method}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}")
    return int(not all(is_right))


if __name__ == "__main__":
    sys.exit(main())
