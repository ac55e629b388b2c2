"""Compare SmolLM3-3B's prompts, log-probabilities and greedy text with transformers', on its real weights.

    python -m experiments.smollm3_equality

Both compute in float32, in about 8 GB: they are never in memory together, and each widens a weight only to use it.
"""

import gc
import re
import sys

import numpy as np
import torch
import transformers
from torch.nn.utils import parametrize

import jspec
from jspec.models.chat_template import PINNED_DATE

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
NEW_TOKENS = 8


class Widened(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


def from_jspec(name):
    """The prompt's ids, a reply that was drafted by n-grams, and its tokens' log-probabilities."""
    target = jspec.load_target(name, dtype="float32", thinking=False)
    decoder = jspec.build_decoder(target, "ngram", depth=3, width=1, coupled=False)
    engine = jspec.Engine(decoder, jspec.EngineConfig(batch_size=1, max_length=128))
    ids = target.tokenizer.encode_chat(CHAT)
    (sample,) = engine.generate([ids], jspec.Settings(max_new_tokens=NEW_TOKENS, logprobs=True))
    print(f"{len(ids)} prompt tokens, and the reply {sample.text!r}")
    return ids, sample.token_ids, np.array(sample.logprobs)


def from_transformers(name, ids):
    """The log-probabilities of the token after each of `ids`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    for module in list(model.modules()):
        if hasattr(module, "weight"):
            parametrize.register_parametrization(module, "weight", Widened(), unsafe=True)
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1).numpy()


def check_prompts(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    for thinking in (None, True, False):
        switch = {} if thinking is None else {"enable_thinking": thinking}
        text = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False, **switch)
        text = re.sub("(?<=Today Date: ).*", PINNED_DATE.strftime("%d %B %Y"), text)  # jspec pins the date.
        ours = jspec.load_target(name, thinking=thinking, layers=False).tokenizer
        assert ours.encode_chat(CHAT) == theirs.encode(text, add_special_tokens=False), thinking
    print("The prompts are equal, with thinking unset, on and off.")


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM3-3B"
    check_prompts(name)
    prompt, reply, found = from_jspec(name)
    gc.collect()
    expected = from_transformers(name, prompt + reply[:-1])[len(prompt) - 1 :]
    error = np.abs(found - expected[np.arange(len(reply)), reply]).max()
    print(f"The largest difference in a log-probability is {error:.1e}.")
    assert expected.argmax(axis=-1).tolist() == reply and error < 1e-3
