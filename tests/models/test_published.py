"""What jspec expects of real checkpoints, against what public sources show of them. No weights are read.

published.json was gathered by a model from copies and descriptions, in public repositories, of each checkpoint's config
and index. `weights` counts the text model and its MTP layer. A tensor's shape is null where no source gave it.
"""

import json
import math
import re
from pathlib import Path

import jax
import pytest
from flax import nnx

from jspec.heads.formats.writing import stored_variables
from jspec.heads.mtp import Mtp, MtpConfig
from jspec.models.checkpoint import shapes_of
from jspec.models.config import complete_config
from jspec.models.weights import Stored, named_variables, stored_shapes

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())


def pattern(name):
    """As in memory: numbers as N, a layer's experts together, and a quantised tensor whole."""
    name = re.sub(r"\.\d+\.", ".N.", re.sub(r"\.experts\.\w+\.(\w+)\.weight", r".experts.\1", name))
    return re.sub(r"experts\.(gate|up)_proj$", "experts.gate_up_proj", re.sub("_(blocks|scales)$", "", name))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_names_shapes_and_the_count_of_weights(name):
    facts = PUBLISHED[name]
    model = shapes_of(complete_config(facts["config"], name), "bfloat16")
    own, mtp, layout = stored_shapes(named_variables(model)), {}, model.mtp
    if layout:

        def build(model):
            mtp.update(stored_shapes(stored_variables(Mtp(MtpConfig(), model, nnx.Rngs(0)))))

        jax.eval_shape(build, model)
    copies = [own["embed_tokens.weight"]] * len(layout.copies if layout else ())
    assert facts["weights"] in (None, sum(map(math.prod, [*own.values(), *mtp.values(), *copies])))

    expected = {pattern(key): shape for key, shape in own.items()} | {
        f"mtp {pattern(key)}": x for key, x in mtp.items()
    }
    found = set()
    for key, shape in facts["tensors"].items():
        if layout and key.endswith(layout.copies) and ".layers." in key:
            continue
        key = key.replace(".N.", ".0.")
        adopted = model.adopt(key, Stored((), None))
        found.add(key := pattern(adopted[0]) if adopted else f"mtp {pattern(layout.own_name(key))}")
        assert key in expected and (shape is None or tuple(shape) == expected[key]), key
    if len(found) > 10:  # The sources list them all, but for the MTP layer of Qwen3.5-9B.
        assert {key for key in expected.keys() - found if not (key.startswith("mtp ") and "9B" in name)} == set()
