"""The example of docs/own_target.md, which checks its own reply against a pass with no cache."""

import importlib.util
import re
import sys

import pytest
from flax import nnx

import jspec
from tests.support.models import checkpoint, tiny_target
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("one_batch_size")
EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own_target.md").read_text(), re.DOTALL)[0]
DEFINITION = EXAMPLE.partition("\ntarget, prompt =")[0]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def run(source):
        (path := tmp_path / "mine.py").write_text(source)
        module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("mine", path))
        monkeypatch.setitem(sys.modules, "mine", module)
        exec(compile(source, spec.origin, "exec"), vars(module))
        return module

    return run


def test_the_example_decodes_and_replays(imported, capsys):
    mine = imported(EXAMPLE)
    replayed = jspec.evaluate(
        mine.decoder, [mine.prompt], jspec.Settings(max_new_tokens=24), replay=True, diagnose="off"
    )
    assert replayed.samples == [mine.sample] and replayed.acceptance_length > 1 and len({*mine.sample.token_ids}) > 1
    assert "Warning" not in capsys.readouterr().err


def test_editing_its_code_or_weights_changes_its_identity(imported):
    target = imported(DEFINITION).Tiny(nnx.Rngs(0))
    first = target.identity()
    assert imported(DEFINITION).Tiny(nnx.Rngs(0)).identity() == first
    target.qkv[1].bias[...] += 1
    assert target.identity()["weights"] != first["weights"]
    edited = imported(DEFINITION.replace("x += attend", "x -= attend")).Tiny(nnx.Rngs(0)).identity()
    assert edited["weights"] == first["weights"] and edited["config"] != first["config"]


def test_what_it_does_not_offer_is_refused(imported):
    target = imported(DEFINITION).Tiny(nnx.Rngs(0))
    with pytest.raises(jspec.JspecError, match="defines no `check_taps`"):
        target.check_taps((1,))
    with pytest.raises(jspec.JspecError, match="no tokenizer"):
        jspec.evaluate(jspec.build_decoder(target), ["hi"])


def test_an_origin_reads_text_as_the_model_in_its_folder_does():
    origin, model = jspec.Origin.load(checkpoint()), tiny_target()
    assert origin.tokenizer.encode_chat("hi") == model.tokenizer.encode_chat("hi")
    assert origin.end_tokens == model.end_tokens
