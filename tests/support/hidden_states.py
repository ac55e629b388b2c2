"""What vLLM's extraction of hidden states writes, computed by transformers. Written from vLLM 0.36.0's source."""

import contextlib
import fcntl
import functools
import os
import threading
import time

import numpy as np
import safetensors.numpy

import jspec
from tests.support.models import checkpoint
from tests.support.servers import serving

NEMOTRON = {
    "family": "nemotron_h",
    "hybrid_override_pattern": "M*-",
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 1,
    "chunk_size": 16,
}
_ONE_PASS = threading.Lock()  # Hooks belong to the model, which threads share.


def nemotron_checkpoint():
    """A tiny Nemotron-H, of a Mamba layer, attention and an MLP. jspec does not run that family."""
    return checkpoint(**NEMOTRON)


@functools.cache
def torch_model(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def states_of(folder, ids, layers, normed=False):
    """[T, layers, H]. transformers' last entry is after the final norm, so unless `normed`, a hook takes its place."""
    import torch

    model, before = torch_model(folder), []
    norm = getattr(model.base_model, "norm", None) or model.base_model.norm_f
    with _ONE_PASS, torch.no_grad(), norm.register_forward_pre_hook(lambda _, inputs: before.append(inputs[0])):
        states = model(torch.tensor([list(ids)]), output_hidden_states=True, use_cache=False).hidden_states
    states = states if normed else (*states[:-1], before[0])
    return torch.stack([states[layer][0] for layer in layers], 1).numpy()


def greedy_reply(folder, prompt, limit):
    """By whole passes, with no cache."""
    import torch

    ids = list(prompt)
    while len(ids) < len(prompt) + limit and ids[len(prompt) :][-1:] != [1]:
        with _ONE_PASS, torch.no_grad():
            ids.append(int(torch_model(folder)(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def write_file(path, ids, states):
    safetensors.numpy.save_file({"token_ids": np.array(ids, np.int64), "hidden_states": states}, path)


def write_stored(folder, out, samples, layers, **options):
    """As speculators stores them."""
    out.mkdir(exist_ok=True)
    for row, ids in enumerate(samples):
        write_file(out / f"hs_{row}.safetensors", ids, states_of(folder, ids, layers, **options))
    return out


@contextlib.contextmanager
def extracting(folder, shared, layers):
    """A stand-in server. It responds while it still holds a file's lock, and notes the most that `shared` has held."""

    def write(path, ids, lock):
        time.sleep(0.02)
        write_file(path, ids, states_of(folder, ids, sorted({*layers})))
        sizes = []
        for file in shared.glob("cmpl-*.safetensors"):
            with contextlib.suppress(FileNotFoundError):
                sizes.append(file.stat().st_size)
        server.most_bytes = max(server.most_bytes, sum(sizes))
        os.close(lock)

    def decorate(body, ids, response):
        path = shared / f"cmpl-{body['request_id']}-0-{os.urandom(4).hex()}.safetensors"
        fcntl.flock(lock := os.open(f"{path}.lock", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
        writers.append(threading.Thread(target=write, args=(path, body["prompt"], lock)))
        writers[-1].start()
        response["choices"][0]["prompt_token_ids"] = body["prompt"]
        response["kv_transfer_params"] = {"hidden_states_path": str(path)}

    writers = []
    shared.mkdir(exist_ok=True)
    with serving(
        "vllm", jspec.load_target(folder, layers=False), lambda ids: greedy_reply(folder, ids, 1)[0]
    ) as server:
        server.decorate, server.most_bytes = decorate, 0
        yield server
    for writer in writers:
        writer.join()


@contextlib.contextmanager
def vllm_server(folder, shared, layers):
    with extracting(folder, shared, layers) as server:
        yield server.url
