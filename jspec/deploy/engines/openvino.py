"""OpenVINO GenAI 2026.4.1, with optimum-intel 2.2.0 as the converter."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jspec.deploy.engines.scripts import Deployment, script, serving_script
from jspec.deploy.engines.support import Support, TapRule, differing_taps, other_architecture
from jspec.heads.formats import specforge
from jspec.heads.formats.reading import HeadFiles

SUPPORTS = (
    Support("eagle3", "eagle3", "specforge", "reduced vocabulary", TapRule(counts=range(3, 4)), trees=True),
    Support("dflash", "dflash", "dflash", taps=TapRule()),  # Its sliding layers are not causal, and jspec's are.
)
WITHOUT_MTP = ()
RUNS_OTHERWISE: dict[str, str] = {}
_SET_TAPS = """# The converter ignores the head's taps. Here each is 1 less than jspec's number.
python - <<'END'
from xml.etree import ElementTree

model = ElementTree.parse("head/openvino_model.xml")
ElementTree.SubElement(model.getroot().find("rt_info"), "hidden_layers_list", value="{layers}")
model.write("head/openvino_model.xml")
END"""


def misreadings(files: HeadFiles, head: Any, kind: str) -> Iterator[str]:
    if kind == "dflash":
        yield from other_architecture(files, "DFlashDraftModel")
        if not (files.config.get("dflash_config") or {}).get("target_layer_ids"):
            yield "It needs target_layer_ids in dflash_config."
        return
    yield from other_architecture(files, specforge.ARCHITECTURE, "Eagle3LlamaForCausalLM")
    if not {"lm_head.weight", "midlayer.hidden_norm.weight"} <= files.shapes.keys():
        yield "It needs lm_head and the name midlayer, and fills in what is missing at random."
    converter, layers = files.folder / "convert.sh", files.target_layers or 0
    if not converter.is_file() or _set_taps(head) not in converter.read_text(errors="replace"):
        yield from differing_taps(head, (3, layers // 2 + 1, layers - 2))  # Whatever the config says.


def _set_taps(head: Any) -> str:
    return _SET_TAPS.format(layers=" ".join(str(tap - 1) for tap in head.taps))


def scripts(deployment: Deployment) -> dict[str, str]:
    tree, weights = deployment.tree, "fp32" if deployment.is_float32 else "fp16"
    convert = f"optimum-cli export openvino --task text-generation-with-past --weight-format {weights}"
    steps = [
        "export CI=true  # Or OpenVINO sends telemetry.",
        deployment.find_target(),
        f'{convert} --model "$target" target',
        "# The converter loads its own classes as remote code. This folder's config names no code.",
        f'{convert} --model "$PWD" --trust-remote-code head',
    ]
    if deployment.support.kind == "eagle3":
        steps.append(_set_taps(deployment.head))
    return {
        "convert.sh": script("Needs optimum-intel 2.2.0. GenAI 2026.4.1 cannot run the DFlash heads of 2.4.0.", *steps),
        "serve.sh": serving_script(
            f"env CI=true python server.py target head --name {shlex.quote(deployment.target_name)}",
            f"--end-tokens {' '.join(map(str, deployment.origin.end_tokens))}",
            f"--depth {tree.depth} --width {tree.width} --nodes {tree.nodes}{' --float32' * deployment.is_float32}",
        ),
        "server.py": Path(__file__).with_name("openvino_server.py").read_text(encoding="utf-8"),
    }
