"""MTP layers against transformers' MTP module, wired for each family as vLLM and SGLang wire it."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx

import jspec
from jspec.cli import main
from jspec.deploy.check import check_head
from jspec.heads.mtp import Mtp, MtpConfig
from jspec.models.weights import weights_digest
from tests.support.decoding import ENDLESS, greedy_context, likeliest_paths, row_paths
from tests.support.families import MTP_NAMES, assert_greedy, family, target_of
from tests.support.models import checkpoint, random_prompts
from tests.support.paths import edit_json
from tests.support.training import CORPUS, config

pytestmark = pytest.mark.usefixtures("one_batch_size")
slow = pytest.mark.slow


@torch.no_grad()
def draft_log_probs(name, convention, prompt, path, window=None, keep_first=None):
    """With no cache: the choices after `path`, which begins with the root."""
    model = family(name)[1]
    decoder, seen = model.get_decoder(), {}
    hook = decoder.norm.register_forward_hook(lambda _, inputs, output: seen.update(before=inputs[0], after=output))
    model(torch.tensor([prompt]), use_cache=False)
    hook.remove()
    model.mtp.config.mtp_hidden_states_first = name == "mimo"
    hidden = seen["before" if (name, convention) == ("mimo", "vllm") else "after"]
    for depth in range(1, len(path) + 1):
        embedded = decoder.embed_tokens(torch.tensor([[*prompt[1:], *path[:depth]]]))
        if name == "mimo" or convention == "vllm":
            embedded[:, 0] = 0
        positions = torch.arange(embedded.shape[1])[None]
        rope = decoder.rotary_emb(embedded, positions.expand(3, 1, -1) if "qwen3_5" in name else positions)
        mask = torch.full((1, 1, *positions.shape[1:] * 2), -torch.inf).triu(1)
        if window:
            mask[..., (positions <= positions.T - window) & (positions >= keep_first)] = -torch.inf
        out = model.mtp(embedded, hidden, rope, mask, positions, None)
        hidden = torch.cat([hidden, out[:, -1:]], dim=1)
    return model.lm_head(out[0, -1]).log_softmax(-1).numpy()


@jax.jit
def first_tree(decoder, features, tokens):
    drafter, count = decoder.drafter, np.array([tokens.shape[1] - 1])
    state = drafter.observe(
        drafter.init(jspec.StateSpec(1, 64)), jspec.Commit(tokens[:, :-1], features, tokens[:, -1], count)
    )
    return drafter.propose(np.zeros((1, 2), np.uint32), state, decoder.shape.for_drafters(), greedy_context())[0]


@pytest.mark.parametrize(
    ("name", "convention"),
    [
        ("mimo", "vllm"),
        pytest.param("mimo", None, marks=slow),
        pytest.param("qwen3_5", None, marks=slow),
        pytest.param("qwen3_5_moe_text", None, marks=slow),
        pytest.param("glm4_moe", None, marks=slow),
        pytest.param("glm4_moe", "vllm", marks=slow),
        pytest.param("deepseek_v3", "vllm", marks=slow),
    ],
)
def test_a_tree_holds_the_likeliest_paths_of_a_cache_free_model(name, convention):
    """The target's layers stay on the disk, as in a replay."""
    (folder, model), prompt, root = family(name), [5, 9, 3, 3, 17], 8
    target = jspec.load_target(folder, dtype="float32", layers=False)
    reach = {"window": 2, "keep_first": 1} if name == "deepseek_v3" else {}
    options = {"convention": convention, **reach}
    decoder = jspec.build_decoder(
        target, "mtp", depth=3, width=2, nodes=9, growth="best_first", drafter_options=options
    )
    seen, norm = [], model.get_decoder().norm
    with torch.no_grad(), norm.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output])):
        model(torch.tensor([prompt]), use_cache=False)
    features = seen[decoder.drafter.taps == (jspec.FINAL_TAP,)].numpy()
    tree = first_tree(decoder.replace(target=None), features, np.array([[*prompt, root]]))

    def children(path):
        return np.arange(target.vocab_size), draft_log_probs(name, convention, prompt, path, **reach)

    assert row_paths(tree) == likeliest_paths(root, children, decoder.shape)
    paths = {0: [root]}
    for node in range(1, tree.size):
        parent, token = int(tree.parents[0, node]), int(tree.tokens[0, node])
        paths[node], own = [*paths[parent], token], tree.scores[0, node] - tree.scores[0, parent]
        assert own == pytest.approx(children(paths[parent])[1][token], abs=5e-4)


@pytest.mark.parametrize("name", ["glm4_moe", pytest.param("qwen3_5", marks=slow), pytest.param("mimo", marks=slow)])
def test_an_export_has_the_checkpoints_own_tensors(name, tmp_path):
    folder, target = family(name)[0], target_of(name)
    head = jspec.build_decoder(target, "mtp", drafter_options={"convention": "vllm"}).drafter.head
    jspec.export_head(head, target, "mtp", tmp_path)
    written, stored = (safetensors.numpy.load_file(one / "model.safetensors") for one in (tmp_path, folder))
    np.testing.assert_equal(written, {key: x for key, x in stored.items() if key.startswith(MTP_NAMES[name][0])})
    loaded = jspec.load_head(tmp_path, target)
    assert (loaded.config, weights_digest(loaded)) == (head.config, weights_digest(head))
    assert check_head(tmp_path, str(folder)).problems == []


@slow
def test_training_fine_tunes_the_checkpoints_layer_and_a_replay_equals_a_live_run(tmp_path):
    (folder, reference), target = family("glm4_moe_lite"), target_of("glm4_moe_lite")
    corpus, rows = jspec.build_corpus(target, 200, config=CORPUS, batch_size=1), []
    training = config(arch="mtp", arch_options={}, steps=30, learning_rate=3e-3, sampled_vocab=20)
    trained = jspec.train(target, corpus, training, out=tmp_path / "head", on_metrics=rows.append)
    assert rows[-1]["loss"] < 0.9 * rows[0]["loss"]
    own = jspec.build_decoder(target, "mtp").drafter.head
    before, after = (head.layer.mlp.experts.down_proj[...].ravel() for head in (own, trained))
    assert 0.9 < np.corrcoef(before, after)[0, 1] < 0.9999
    assert main(f"export {tmp_path}/head --target {folder} --format mtp --out {tmp_path}/export".split()) == 0
    decoder = jspec.build_decoder(target, "mtp", depth=2, width=3, drafter_options={"draft": f"{tmp_path}/export"})
    assert weights_digest(decoder.drafter.head) == weights_digest(trained)
    run = decoder, random_prompts(3), ENDLESS, jspec.EngineConfig(batch_size=1, max_length=64)
    live, replayed = jspec.evaluate(*run), jspec.evaluate(*run, replay=True)
    assert_greedy(reference, live.samples)
    assert [one.rounds for one in live.samples] == [one.rounds for one in replayed.samples]
    assert live.acceptance_length > 1 and 2 < live.summary["experts_per_round"] <= 8
    assert replayed.summary["experts_per_round"] is None


def test_a_checkpoint_without_the_layers_says_so(target, tmp_path):
    with pytest.raises(jspec.JspecError, match=r"has no MTP layers\. Train"):
        jspec.build_decoder(target, "mtp")
    folder = shutil.copytree(checkpoint(family="qwen2", shard_size="20KB"), tmp_path / "model")
    edit_json(folder / "config.json", model_type="mimo", num_nextn_predict_layers=1)
    with pytest.raises(jspec.JspecError, match="has no MTP layers among its tensors"):
        jspec.build_decoder(jspec.load_target(folder, layers=False), "mtp")
    with pytest.raises(jspec.JspecError, match="whose family has no names for an MTP layer"):
        jspec.export_head(Mtp(MtpConfig(), target, nnx.Rngs(0)), target, "mtp", tmp_path / "out")
