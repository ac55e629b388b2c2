"""jspec beside transformers in float32, and beside llama.cpp, at batch 1, on the first turn of each prompt.

    python experiments/cpu_speed.py [--target NAME --draft SMALL_MODEL --subset 6 --gguf f32.gguf f16.gguf]

jspec speculates as `jspec generate` would. The contenders take turns on each prompt, so that a noisy machine slows all
of them alike. Finished prompts are kept in `--out`, and the same command goes on from them.
"""

import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
import tyro

import jspec
from jspec.cli.generate import Generate
from jspec.common.options import from_flat
from jspec.evaluation import plots
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.tables import Table
from jspec.identity import for_settings
from jspec.models.hub import DEFAULT_TARGET
from jspec.storage.files import Format, append_line, locked, resume_lines, write_text
from jspec.storage.identity import claim

PLAIN, SPECULATING = "jspec, plain", "jspec, speculating"


@dataclass(frozen=True)
class Options:
    target: str = DEFAULT_TARGET
    draft: str | None = None
    """A small model, which then drafts for both tools."""
    gguf: tuple[Path, ...] = ()
    """The target, from llama.cpp's convert_hf_to_gguf.py. Each is a contender. They need llama-cpp-python, which pip
    builds for this CPU."""
    prompts: str = "spec-bench"
    subset: int = 12
    max_new_tokens: int = 128
    out: Path = Path("runs/cpu-speed")


class FirstPass(transformers.generation.BaseStreamer):
    """Notes when the first pass ends, and how many tokens it gave. The prompt is streamed before it."""

    def __init__(self):
        self.passes = []

    def put(self, tokens):
        self.passes.append((time.perf_counter(), tokens.numel()))

    def end(self):
        pass


def by_transformers(model, ids, count, **method):
    """The new tokens, how many of them came after the first pass, and the seconds after it and in all."""
    clock, started = FirstPass(), time.perf_counter()
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, streamer=clock, **method)
    ended, (first_at, first_count), tokens = time.perf_counter(), clock.passes[1], output[0, len(ids) :].tolist()
    return tokens[:count], len(tokens) - first_count, ended - first_at, ended - started


def llama_cpp_with(gguf, end_tokens, max_length):
    import llama_cpp

    cores = torch.get_num_threads()  # The binding's default is half of them.
    model = llama_cpp.Llama(str(gguf), n_ctx=max_length, n_threads=cores, n_threads_batch=cores, verbose=False)

    def run(ids, count):
        """The likeliest token is taken straight from the logits, which spares it the binding's samplers."""
        model.reset()
        started, tokens, times = time.perf_counter(), [], []
        while len(tokens) < count and not (tokens and tokens[-1] in end_tokens):
            model.eval(tokens[-1:] or ids)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens.append(int(logits.argmax()))
            times.append(time.perf_counter())
        return tokens, len(tokens) - 1, times[-1] - times[0], times[-1] - started

    return run


def by_jspec(engine, ids, count):
    request = engine.submit(ids, jspec.Settings(max_new_tokens=count))
    while engine.busy:
        engine.step()
    times, tokens = request.times, request.token_ids
    return tokens, len(tokens) - 1, times["finished"] - times["first_token"], times["finished"] - times["submitted"]


def contenders(options, target, max_length):
    def ours(decoder):
        return partial(by_jspec, jspec.Engine(decoder, jspec.EngineConfig(max_length=max_length)))

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    theirs, method = partial(by_transformers, load(options.target)), {"drafter": "model"} if options.draft else {}
    generate = from_flat(Generate, {"prompt": "", "target": options.target, "draft": options.draft, **method})
    decoder = for_settings(generate.method.fastest_here().build_decoder(target), generate.settings)
    found = {PLAIN: ours(jspec.build_decoder(target)), SPECULATING: ours(decoder)}
    found |= {f"llama.cpp, {path.stem}": llama_cpp_with(path, target.end_tokens, max_length) for path in options.gguf}
    if options.draft:
        return found | {"transformers, assisted": partial(theirs, assistant_model=load(options.draft))}
    lookup = partial(theirs, prompt_lookup_num_tokens=10)
    return found | {"transformers, plain": theirs, "transformers, prompt lookup": lookup}


def summary(rows):
    def rates(name):
        tokens, decoded, decoding, total = zip(*(row[name] for row in rows), strict=True)
        return sum(decoded) / sum(decoding), sum(map(len, tokens)) / sum(total)

    header = ["contender", "decoding tokens/s", "with prefill", "jspec's lead", "with prefill", "same output"]
    lines = []
    for name in rows[0]:
        leads = [ours / theirs for ours, theirs in zip(rates(SPECULATING), rates(name), strict=True)]
        same = sum(row[name][0] == row[PLAIN][0] for row in rows)
        lines.append([name, *rates(name), *leads, f"{same} of {len(rows)}"])
    return Table("Speed at batch 1", header, lines)


def main(options):
    target, journal = jspec.load_target(options.target, dtype="float32"), options.out / "times.jsonl"
    prompts = [prompt.turns[0] for prompt in jspec.load_prompts(options.prompts, subset=options.subset)]
    settings = jspec.Settings(max_new_tokens=options.max_new_tokens)
    runners = contenders(options, target, check_prompts(target, jspec.load_prompts(prompts), settings, None))
    for run in runners.values():
        run(target.tokenizer.encode_chat("Hello"), 4)  # Compiles, and touches every weight.
    with locked(options.out):
        identity = asdict(options) | {"gguf": [path.name for path in options.gguf], "out": None}
        claim(options.out / "run.json", Format(1), identity)
        rows = resume_lines(journal)
        for ids in map(target.tokenizer.encode_chat, prompts[len(rows) :]):
            rows.append({name: run(ids, options.max_new_tokens) for name, run in runners.items()})
            append_line(journal, rows[-1])
    table = summary(rows)
    write_text(options.out / "speed.md", table.markdown())
    names, decoding, overall, *_ = zip(*table.rows, strict=True)
    columns = {"decoding tokens per second": decoding, "with prefill": overall}
    with plots.panels(len(columns), height=1.0 + 0.32 * len(names), sharey=True) as (figure, panels):
        for index, (axes, (title, rates)) in enumerate(zip(panels, columns.items(), strict=True)):
            axes.bar_label(axes.barh(names, rates, height=0.65, color=f"C{index}"), fmt="%.1f", padding=4)
            axes.set_xlabel(title)
            axes.grid(axis="y", visible=False)
            axes.margins(x=0.15, y=0.02)
        panels[0].invert_yaxis()
    plots.save(figure, options.out / "speed.png")
    table.print()


if __name__ == "__main__":
    main(tyro.cli(Options))
