"""FP8 and MXFP4 checkpoints, against what PyTorch and transformers make of the same bytes."""

import shutil

import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import jspec
from jspec.models.weights import weights_digest
from tests.support.families import family
from tests.support.models import checkpoint
from tests.support.paths import edit_json

BLOCKS = {"quant_method": "fp8", "weight_block_size": [12, 20]}  # Neither divides a size, so the edges are partial.
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def rewritten(source, folder, change, **config):
    """A copy of a checkpoint in which `change(name, tensor)` gives the tensors to store for each."""
    shutil.copytree(source, folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {key: x.contiguous() for name, tensor in stored.items() for key, x in change(name, tensor).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


@pytest.mark.parametrize(
    ("stated", "ending", "block", "as_byte"),
    [
        (BLOCKS, "_scale_inv", (12, 20), False),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"block_structure": [12, 20]}}}}, "_scale", (12, 20), True),
        (COMPRESSED, "_scale", (1, 99), False),
        ({"quant_method": "fp8"}, "_scale", (99, 99), False),
    ],
)
def test_fp8_is_multiplied_by_its_scales(stated, ending, block, as_byte, tmp_path, capsys):
    def change(name, tensor, widen):
        if not name.endswith("proj.weight"):
            return {name: tensor}
        counts = [-(-size // step) for size, step in zip(tensor.shape, block, strict=True)]
        powers = torch.randint(120, 127, counts, generator=torch.manual_seed(len(name)))
        narrow, scales = (16 * tensor).to(torch.float8_e4m3fn), 2.0 ** (powers - 127)
        if widen:
            return {name: narrow.float() * torch.kron(scales, torch.ones(block))[: len(tensor), : tensor.shape[1]]}
        return {
            name: narrow,
            name + ending: powers.byte() if as_byte else scales.squeeze() if block[0] == 99 else scales,
        }

    source = family("glm4_moe")[0]
    narrow = rewritten(source, tmp_path / "narrow", lambda *pair: change(*pair, False), quantization_config=stated)
    wide = rewritten(source, tmp_path / "wide", lambda *pair: change(*pair, True))
    found, expected = (jspec.build_decoder(jspec.load_target(one, dtype="bfloat16"), "mtp") for one in (narrow, wide))
    assert weights_digest(found) == weights_digest(expected)
    assert "FP8 weights of" in (notice := capsys.readouterr().err) and "widened to bfloat16: " in notice


def test_mxfp4_equals_transformers_widening(tmp_path):
    def change(name, tensor, widen):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        shape, seeded = (len(tensor), tensor.shape[2], tensor.shape[1] // 32), torch.manual_seed(len(name))
        blocks, scales = (
            torch.randint(256, (*shape, 16), generator=seeded).byte(),
            torch.randint(118, 130, shape).byte(),
        )
        if widen:
            return {name: convert_moe_packed_tensors(blocks, scales)}
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    source, stated = checkpoint(family="gpt_oss", intermediate_size=64, num_local_experts=5), {"quant_method": "mxfp4"}
    narrow = rewritten(source, tmp_path / "narrow", lambda *pair: change(*pair, False), quantization_config=stated)
    wide = rewritten(source, tmp_path / "wide", lambda *pair: change(*pair, True))
    assert weights_digest(jspec.load_target(narrow)) == weights_digest(jspec.load_target(wide))


def test_scales_that_do_not_fit_and_a_missing_expert_are_named(tmp_path):
    source, key = family("glm4_moe")[0], "model.layers.1.mlp.experts.2.up_proj.weight"
    faults = {
        "_scale_inv .* does not fit": lambda x: {key: x.to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.ones(7, 7)},
        " .* has no FP8 or MXFP4 scales": lambda x: {key: x.to(torch.float8_e4m3fn)},
        r"\.$": lambda x: {},
    }
    for number, (message, fault) in enumerate(faults.items()):
        folder = rewritten(source, tmp_path / str(number), lambda name, x, f=fault: f(x) if name == key else {name: x})
        with pytest.raises(jspec.JspecError, match=r"experts\.2\.up_proj\.weight" + message):
            jspec.load_target(folder)
