"""Tiny random checkpoints, written by transformers, and heads and drafters that fit them."""

import functools
import string
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx

import jspec
from jspec.heads.eagle import Eagle1, Eagle1Config, Eagle3, Eagle3Config
from jspec.models.weights import named_variables
from tests.support.blocks import random_block_head
from tests.support.marks import slow

SPECIAL = ["<s>", "<end>", "<user>", "<bot>", "<system>", "<unk>"]
TEMPLATE = (
    "<s>{% for m in messages %}<{{ 'bot' if m.role == 'assistant' else m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)
LETTERS = " " + string.ascii_lowercase[:17]
VOCAB = len(SPECIAL) + len(LETTERS)
DRAFTERS = ("eagle", "ngram", *slow("eagle1", "model", "eagle+ngram"))
IDLE_LAYERS = 0, 1, 3, 5, 6, 7  # Of the deep checkpoint. The other two lie between the default taps 2, 4 and 5.
_FOLDER = tempfile.TemporaryDirectory(prefix="jspec-tests-")


def write_tokenizer(folder, letters=LETTERS):
    import tokenizers
    import transformers

    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *letters])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def write_model(folder, family="llama", seed=0, shard_size="1GB", idle_layers=(), **changes):
    """Returns the PyTorch model. Norms and biases are random too, so that ignoring one shows. An idle layer adds
    exactly nothing to the residual stream.
    """
    import torch
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 64}
    if family != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    options = sizes | {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.2} | changes
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options)).eval()
    for index in idle_layers:
        model.model.layers[index].self_attn.o_proj.weight.data.zero_()
        model.model.layers[index].mlp.down_proj.weight.data.zero_()
    randomise_vectors(model).save_pretrained(folder, max_shard_size=shard_size)
    return model


def randomise_vectors(model):
    import torch

    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("_bias"):
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):  # Or a recurrent state would be forgotten within a token.
            tensor -= 4
    return model


@functools.cache
def checkpoint(**changes):
    """The folder of a tiny chat model. Do not change its files."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    write_model(folder, **changes)
    write_tokenizer(folder)
    return folder


def deep_checkpoint():
    """With enough layers for EAGLE-3's default taps, and room for the built-in prompts."""
    return checkpoint(num_hidden_layers=8, max_position_embeddings=512, idle_layers=IDLE_LAYERS)


@functools.cache
def tiny_target(**changes):
    return jspec.load_target(checkpoint(**changes), dtype="float32")


def random_head(target, arch="eagle3", seed=0, vocabulary=True, **options):
    if arch == "eagle1":
        head = Eagle1(Eagle1Config(**options), target, None, nnx.Rngs(seed))
    else:
        ids = np.delete(np.arange(target.vocab_size), [0, 4, 9]) if vocabulary else None
        taps = {} if len(target.layers) >= 7 else {"taps": (0, 1, 2)}
        head = Eagle3(Eagle3Config(**taps | options), target, ids, nnx.Rngs(seed))
    rng = np.random.default_rng(seed)
    for variable in named_variables(head, nnx.Param).values():
        variable[...] += 0.1 * rng.normal(size=variable.shape).astype(np.float32)
    return head


def make_drafter(name, target, seed=0):
    if "+" in name:
        return jspec.MergedDrafter(*(make_drafter(part, target, seed) for part in name.split("+")))
    if name in ("eagle", "eagle1"):
        return jspec.EagleDrafter(random_head(target, "eagle3" if name == "eagle" else name, seed))
    if name in ("dflash", "dflash2", "dspark"):
        return random_block_head(target, name).drafter()
    if name == "model":
        return jspec.ModelDrafter(tiny_target(num_hidden_layers=1, seed=seed + 1), target)
    return jspec.NgramDrafter() if name == "ngram" else name


def random_prompts(count, seed=0, longest=20):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, VOCAB, rng.integers(1, longest + 1)).tolist() for _ in range(count)]
