"""Write docs/api.md from the docstrings of the public names: python docs/make_api.py"""

import ast
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import jspec

SECTIONS = {
    "Models": "load_target Model Checkpoint Outline Target Origin JspecError",
    "Prompts and settings": "load_prompts Prompt Settings",
    "Decoders": "build_decoder Decoder EagleDrafter BlockDrafter ModelDrafter NgramDrafter NgramConfig MergedDrafter",
    "Measuring": "evaluate evaluate_server Results Sample run_experiment audit AuditReport",
    "Reports and diagnosis": "write_report paper_table PaperTable plot Diagnosis RoundCosts",
    "Corpora and training": "build_corpus CorpusConfig Endpoint Corpus CorpusSample train TrainConfig "
    "HiddenStatesConfig load_head save_head",
    "Deploying a head": "export_for export_head check_head HeadCheck measure_misreadings Misreadings Reading",
    "The engine": "Engine EngineConfig Request Policy Bandit Call",
    "Reinforcement learning": "SampleBatch score_tokens save_target acceptance_by_version",
    "The round": "start prefill step explain_step State Round",
    "Writing a drafter": "Drafter StateSpec Commit Sampling Tree TreeShape DraftShape DraftContext "
    "LayerView grow Choices Frontier FINAL_TAP",
    "Writing a growth rule": "Growth Candidates Beam BestFirst FixedShape FixedConfig",
    "Writing a verifier": "Verifier NodeProbs draw uniform",
    "Writing a logits function": "LogitsFunction NodeText",
    "Writing a head or a loss": "Head Anchors Prediction",
    "Layers and caches": "LayerConfig Linear RMSNorm MLP Attention DecoderLayer Embedding Rope "
    "KVCache CachedAttention causal_mask",
    "Writing a mixer or a family": "Mixer RecurrentState LayerPlan PlannedModel FAMILIES",
}
CONSTANTS = {
    "FINAL_TAP": "The tap for the target's last hidden state, after its final norm. Tap i is the input of layer i.",
    "FAMILIES": "The family that runs each `model_type`: a subclass of `Model`, or its `file.py:Class`. Add yours.",
}
OPENING = """# Python API

<!-- Written by make_api.py from the docstrings. Edit those, and run it. -->

These names, used as `jspec.NAME`, are the public API. Everything else may change. A mistake that you can put right
raises `JspecError`. Records that hold arrays are immutable pytrees, and `record.replace(field=value)` gives a copy.

| Letter in a shape | Meaning | Letter | Meaning |
|---|---|---|---|
| B | Rows of a batch | V | The target's vocabulary |
| T | Tokens in one pass | C | Things to choose among: draft tokens, or candidates |
| S | Slots of a cache | H | Hidden size |
| N | Nodes of a tree | F | Features: the number of taps times H |
| W | Nodes of a frontier | Hq, Hkv | Attention heads for queries, and for keys |
| P | Steps of a path | D | Size of an attention head |
| Q | Anchors in a training row | | |
"""


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def methods_of(cls):
    """Those that it defines, and does not merely override."""
    inherited = {name for base in cls.__mro__[1:] if base.__module__.startswith("jspec") for name in vars(base)}
    inherited |= {"tree_flatten", "tree_unflatten"}  # They are for JAX.
    methods = (node for node in definition(cls).body if isinstance(node, ast.FunctionDef))
    return [one for one in methods if (one.name == "__call__" or one.name[0] != "_") and one.name not in inherited]


def fields_of(cls):
    """Each annotated attribute that it introduces, with its docstring or None."""
    inherited = {name for base in cls.__mro__[1:] for name in getattr(base, "__annotations__", ())}
    for node, after in itertools.pairwise([*definition(cls).body, None]):
        if isinstance(node, ast.AnnAssign) and node.target.id not in inherited:
            text = inspect.cleandoc(after.value.value) if isinstance(after, ast.Expr) else None
            if text or "ClassVar" not in ast.unparse(node.annotation):
                yield node, text


def parameters_of(function):
    arguments = function.args
    named = [*arguments.args, *arguments.kwonlyargs, *filter(None, [arguments.kwarg])]
    return [one.arg for one in named if one.arg not in ("self", "cls")]


def signature(name, function):
    if any(ast.unparse(one).endswith("property") for one in function.decorator_list):
        return name
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(function.args))})"


def markdown(docstring, indent=""):
    text = re.sub(r"\n {8}", " ", docstring or "")
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.MULTILINE)
    text = re.sub(r"Returns:\n {4}", "**Returns:** ", text).replace("\n    ", "\n")
    return textwrap.indent(text, indent).strip()


def field_row(node, text):
    annotation = ast.unparse(node.annotation)
    shapes = " or ".join(f"[{', '.join(shape.split())}]" for shape in re.findall(r"Array, '(.*?)'", annotation))
    is_plain = node.value is not None and not isinstance(node.value, ast.Call)
    default = f"`{ast.unparse(node.value)}`" if is_plain else ""
    return f"| `{node.target.id}` | {shapes.replace('*B', '...') or default} | {' '.join((text or '').split())} |"


def entry(name):
    if name in CONSTANTS:
        return f"### `{name}`\n\n{CONSTANTS[name]}"
    value = getattr(jspec, name)
    node = definition(value)
    if isinstance(node, ast.FunctionDef):
        return f"### `{name}`\n\n`{signature(name, node)}`\n\n{markdown(ast.get_docstring(node))}"
    constructors = [f"`{signature(name, one)}`" for one in node.body if getattr(one, "name", "") == "__init__"]
    parts = [f"### `{name}`", *constructors, markdown(ast.get_docstring(node))]
    if rows := [field_row(*field) for field in fields_of(value)]:
        parts.append("\n".join(["| Field | Shape or default | Meaning |", "|---|---|---|", *rows]))
    parts += [
        f"- **`{signature(one.name, one)}`**: {markdown(ast.get_docstring(one), '  ')}" for one in methods_of(value)
    ]
    return "\n\n".join(parts)


def page():
    sections = (f"## {title}\n\n" + "\n\n".join(map(entry, names.split())) for title, names in SECTIONS.items())
    return "\n".join([OPENING, "\n\n".join(sections), ""])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
