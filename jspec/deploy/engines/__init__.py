"""One file for each engine that serves heads. Each has:

- `SUPPORTS`: the ways in which it runs each kind of head. Export takes the first that fits.
- `WITHOUT_MTP`: the model types whose MTP layer jspec runs, and it does not.
- `RUNS_OTHERWISE`: for a kind that it has code for but is not in `SUPPORTS`, how it differs from jspec.
- `misreadings(files, head, kind)`: where it would read another tool's files otherwise than jspec does.
- `scripts(deployment)`: the scripts that an export gets, by name.
"""

from types import ModuleType
from typing import Literal

from jspec.common.errors import unknown
from jspec.deploy.engines import llama_cpp, openvino, sglang, vllm
from jspec.deploy.engines.support import Support
from jspec.heads.formats.features import kind_of
from jspec.heads.head import Head
from jspec.models.outline import Outline
from jspec.storage.files import read_json

EngineName = Literal["vllm", "sglang", "llama.cpp", "openvino"]
ENGINES: dict[str, ModuleType] = {"vllm": vllm, "sglang": sglang, "llama.cpp": llama_cpp, "openvino": openvino}


def support_for(head: Head, target: Outline, engine: str, unread: tuple[str, ...] = ()) -> Support | list[str]:
    """How `engine` can run the head, or else the problems of the way that has the fewest.

    `unread` are features that cannot be told without reading the weights.
    """
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    kind, model_type = kind_of(head), read_json(target.origin.folder / "config.json").get("model_type", "")
    ways = [support for support in ENGINES[engine].SUPPORTS if support.kind == kind]
    if difference := ENGINES[engine].RUNS_OTHERWISE.get(kind):
        return [difference]
    if not ways:
        return [no_code_for(kind or type(head).__name__, engine)]
    if kind == "mtp" and (target.mtp is None or model_type in ENGINES[engine].WITHOUT_MTP):
        return [f"It has no MTP layer for a {model_type} model. Train with --arch eagle3."]
    problems, best = min(
        ((way.problems(head, target, model_type, unread), way) for way in ways), key=lambda pair: len(pair[0])
    )
    return problems or best


def no_code_for(architecture: str, engine: str) -> str:
    kinds = dict.fromkeys(support.kind for support in ENGINES[engine].SUPPORTS)
    return f"It has no code for the architecture {architecture}. Train with --arch {' or '.join(kinds)}."
