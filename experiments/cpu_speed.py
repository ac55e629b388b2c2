"""jspec beside an earlier release, llama.cpp, OpenVINO GenAI and transformers, at batch 1. See docs/cpu.md.

    python experiments/cpu_speed.py [--release CHECKOUT --peers-python PYTHON --llama-source DIR --llama-server FILE]

Each contender decodes the first turn of every prompt greedily, with the machine to itself. They go round `--turns`
times, and each prompt's quickest turn counts. The same command goes on from what is finished in `--out`.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

import tyro

import jspec
from jspec.cli import main as command_line
from jspec.common.console import say
from jspec.evaluation import plots
from jspec.evaluation.conversations import check_prompts
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET
from jspec.storage.files import Format, append_line, locked, resume_lines, write_text
from jspec.storage.identity import claim

CONTENDERS = Path(__file__).with_name("cpu_contenders.py")
PLAIN, SPECULATING = "jspec, plain", "jspec, speculating"
# Depth, width and nodes. The first chain is the only one of a quick run.
CHAINS, TREES = ((3, 1, 4), (2, 1, 3), (1, 1, 2), (5, 1, 6)), ((3, 2, 4), (4, 2, 8), (4, 4, 16))
# OpenVINO sends telemetry unless CI is set, and crashes under a preloaded tcmalloc.
FOR_PEERS = {"CI": "true", "LD_PRELOAD": ""}


@dataclass(frozen=True)
class Options:
    target: str = DEFAULT_TARGET
    draft: str | None = None
    """A small model, which then drafts for every tool. Otherwise the peers get the head that ships."""
    release: Path | None = None
    """A checkout of an earlier jspec."""
    peers_python: Path | None = None
    """A Python with OpenVINO GenAI and both converters' packages, as `python -m tests.engines.install` makes."""
    llama_source: Path | None = None
    """llama.cpp's source, for its converter."""
    llama_server: Path | None = None
    """From a native release build."""
    openvino: tuple[str, ...] = ("fp16 with float32 sums", "fp16", "int8")
    llama_types: tuple[str, ...] = ("f32", "f16", "bf16", "q8_0")
    transformers: bool = True
    prompts: str = "spec-bench"
    subset: int = 12
    max_new_tokens: int = 128
    turns: int = 2
    quick: bool = False
    """Give each peer one tree, not several to choose from."""
    out: Path = Path("runs/cpu-speed")


@dataclass(frozen=True)
class Contender:
    name: str
    tool: str
    arguments: dict
    tree: tuple[int, int, int] | None = None  # Of those with one name, the table shows the fastest.
    python: Path | None = None  # None is this process.
    environment: dict = field(default_factory=dict)

    def measure(self, prompts, count, folder):
        job = {"tool": self.tool, "arguments": self.arguments, "prompts": prompts, "count": count}
        if self.python is None:
            return runpy.run_path(str(CONTENDERS))["measure"](**job)
        command, environment = [self.python, "-P", CONTENDERS, folder / "last.json"], os.environ | self.environment
        subprocess.run(command, input=json.dumps(job), text=True, env=environment, check=True)
        return json.loads((folder / "last.json").read_text())


def converted(options, engine, weights):
    """A folder with the engine's `target` and `head` in these weights. A draft model is named as a head is."""
    folder, is_llama = (options.out / f"{engine}-{weights}").absolute(), engine == "llama.cpp"
    if (folder / "ready").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    if options.draft:
        folder.mkdir()
        convert = "optimum-cli export openvino --task text-generation-with-past --weight-format fp32 --model '{}' {}"
        convert = "convert_hf_to_gguf.py --outtype f32 '{}' --outfile {}.gguf" if is_llama else convert
        sources = (jspec.load_target(name, layers=False).origin.folder for name in (options.target, options.draft))
        script = " && ".join(map(convert.format, (source.absolute() for source in sources), ("target", "head")))
    else:
        export = ["export", "shipped", "--target", options.target, "--for", engine, "--dtype", "float32"]
        if command_line([*export, "--out", str(folder)]):
            raise SystemExit(2)
        script = (folder / "convert.sh").read_text()
    for flag in ("--outtype f32", "--weight-format fp32"):
        script = script.replace(flag, f"{flag.split()[0]} {weights}")
    (folder / "convert.sh").write_text(script)
    programs = [options.peers_python.absolute().parent, Path(options.llama_source or "").absolute(), os.environ["PATH"]]
    environment = os.environ | FOR_PEERS | {"PATH": os.pathsep.join(map(str, programs))}
    subprocess.run(["sh", folder / "convert.sh"], cwd=folder, env=environment, check=True)
    (folder / "ready").touch()
    return folder


def jspec_contenders(options, max_length):
    flags = ["--target", options.target, "--dtype", "float32", "--max-length", str(max_length)]
    drafting = ["--drafter", "model", "--draft", options.draft] if options.draft else []
    for how, own in (("plain", ["--drafter", "none"]), ("speculating", drafting)):
        yield Contender(f"jspec, {how}", "jspec", {"flags": flags + own})
        if options.release:
            name, path = f"jspec of {options.release.name}, {how}", {"PYTHONPATH": str(options.release.absolute())}
            yield Contender(name, "jspec", {"flags": flags + own}, None, Path(sys.executable), path)


def llama_contenders(options, max_length):
    cores, method = str(len(os.sched_getaffinity(0))), "draft-simple" if options.draft else "draft-eagle3"
    for weights in options.llama_types:
        folder = converted(options, "llama.cpp", weights)
        command = [options.llama_server, "--offline", "--model", folder / "target.gguf", "--threads", cores]
        command += ["--parallel", 1, "--ctx-size", max_length + 64, "--cache-ram", 0]
        if weights == "f32":
            command += ["-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32", "--flash-attn", "off"]
        for tree in (None, *CHAINS[: 1 if options.quick else None]):
            own = ["-md", folder / "head.gguf", "--spec-type", method, "--spec-draft-n-max", tree[0]] if tree else []
            arguments = {"command": list(map(str, command + own)), "log": str(folder / "server.log")}
            yield Contender(f"llama.cpp {weights}, {'speculating' if tree else 'plain'}", "llama.cpp", arguments, tree)


def openvino_contenders(options, end_tokens):
    trees = CHAINS if options.draft else (*CHAINS[:2], *TREES)  # It grows trees only from a head.
    for precision in options.openvino:
        folder = converted(options, "openvino", precision.split()[0])
        arguments = {"target": str(folder / "target"), "draft": str(folder / "head"), "end_tokens": list(end_tokens)}
        for tree in (None, *trees[: 1 if options.quick else None]):
            own = arguments | {"tree": tree, "in_float32": "float32" in precision}
            name = f"OpenVINO {precision}, {'speculating' if tree else 'plain'}"
            yield Contender(name, "OpenVINO", own, tree, options.peers_python, FOR_PEERS)


def contenders(options, target, max_length):
    yield from jspec_contenders(options, max_length)
    if options.llama_server:
        yield from llama_contenders(options, max_length)
    if options.peers_python:
        yield from openvino_contenders(options, target.end_tokens)
    methods = {"plain": {}, "prompt lookup": {"prompt_lookup_num_tokens": 10}}
    for how, method in ({"assisted": {"draft": options.draft}} if options.draft else methods).items():
        if options.transformers:
            yield Contender(f"transformers, {how}", "transformers", {"target": options.target, **method})


def summary(rows):
    turns, trees = defaultdict(list), defaultdict(list)
    for row in rows:
        turns[row["name"], ", ".join(map(str, row["tree"] or ()))].append(row["prompts"])
    for (name, tree), results in turns.items():
        quickest = (min(prompt, key=lambda result: result[3]) for prompt in zip(*results, strict=True))
        tokens, decoded, decoding, total = zip(*quickest, strict=True)
        trees[name].append((sum(decoded) / sum(decoding), sum(map(len, tokens)) / sum(total), tree, tokens))
    best, lines = {name: max(found) for name, found in trees.items()}, []
    for name, (decoding, overall, tree, tokens) in best.items():
        same = sum(own == plain for own, plain in zip(tokens, best[PLAIN][3], strict=True))
        leads = best[SPECULATING][0] / decoding, best[SPECULATING][1] / overall
        lines.append([name, decoding, overall, *leads, f"{same} of {len(tokens)}", tree])
    header = ["contender", "decoding tokens/s", "with prefill", "jspec's lead", "with prefill", "same output"]
    return Table("Speed at batch 1", [*header, "best depth, width, nodes"], lines)


def draw(table, path):
    names, decoding, overall, *_ = zip(*table.rows, strict=True)
    columns = {"decoding tokens per second": decoding, "with prefill": overall}
    with plots.panels(len(columns), height=1.0 + 0.32 * len(names), sharey=True) as (figure, panels):
        for index, (axes, (title, rates)) in enumerate(zip(panels, columns.items(), strict=True)):
            axes.bar_label(axes.barh(names, rates, height=0.65, color=f"C{index}"), fmt="%.1f", padding=4)
            axes.set_xlabel(title)
            axes.grid(axis="y", visible=False)
            axes.margins(x=0.15, y=0.02)
        panels[0].invert_yaxis()
    plots.save(figure, path)


def main(options):
    if options.llama_server and not (options.llama_source and options.peers_python):
        raise SystemExit("To convert the model, --llama-server needs --llama-source and --peers-python.")
    target, journal = jspec.load_target(options.target, layers=False), options.out / "times.jsonl"
    texts = [prompt.turns[0] for prompt in jspec.load_prompts(options.prompts, subset=options.subset)]
    settings = jspec.Settings(max_new_tokens=options.max_new_tokens)
    max_length = check_prompts(target, jspec.load_prompts(texts), settings, None)
    prompts = [list(map(int, target.tokenizer.encode_chat(text))) for text in texts]
    with locked(options.out):
        work = {key: asdict(options)[key] for key in ("target", "draft", "prompts", "subset", "max_new_tokens")}
        claim(options.out / "run.json", Format(1), work)
        rows, entered = resume_lines(journal), list(contenders(options, target, max_length))
        for turn, contender in ((turn, one) for turn in range(options.turns) for one in entered):
            row = {"turn": turn, "name": contender.name, "tree": contender.tree and list(contender.tree)}
            if not any(row.items() <= done.items() for done in rows):
                say(f"Turn {turn + 1}: {contender.name} {contender.tree or ''}")
                rows.append(row | {"prompts": contender.measure(prompts, options.max_new_tokens, options.out)})
                append_line(journal, rows[-1])
    table = summary(rows)
    write_text(options.out / "speed.md", table.markdown())
    draw(table, options.out / "speed.png")
    table.print()


if __name__ == "__main__":
    main(tyro.cli(Options))
