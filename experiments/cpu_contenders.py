"""How each contender of cpu_speed.py decodes. Each imports its own tool, so that this file runs in any Python.

A contender is a context manager that gives `decode(ids, count)`. That returns the new tokens, how many of them came
after the first pass, and the seconds after that pass and in all. As a program, this file runs the JSON job on its
standard input, and writes the results to the file that it is given.
"""

import contextlib
import dataclasses
import json
import socket
import subprocess
import sys
import time
from pathlib import Path


@contextlib.contextmanager
def by_jspec(flags):
    """As `jspec generate` runs, in this release or in 99d429a."""
    import jspec
    from jspec.cli.generate import Generate
    from jspec.cli.parsing import parse

    command = parse(Generate, "generate", ["-", *flags])
    decoder, config = dataclasses.replace(command, method=command.method.fastest_here()).load(), command.engine
    if hasattr(config, "share_prefixes"):  # No contender keeps anything from one prompt for the next.
        from jspec.identity import for_settings

        decoder = for_settings(decoder, command.settings)
        config = dataclasses.replace(config, share_prefixes=False)
    engine = jspec.Engine(decoder, config)
    engine.warm_up()

    def decode(ids, count):
        request = engine.submit(ids, jspec.Settings(max_new_tokens=count))
        while engine.busy:
            engine.step()
        times, tokens = request.times, request.token_ids
        return tokens, len(tokens) - 1, times["finished"] - times["first_token"], times["finished"] - times["submitted"]

    yield decode


@contextlib.contextmanager
def by_transformers(target, draft=None, **method):
    import torch
    import transformers

    class Passes(list, transformers.generation.BaseStreamer):
        """When each pass ends, and how many tokens it gave. The prompt comes first."""

        def put(self, tokens):
            self.append((time.perf_counter(), tokens.numel()))

        def end(self):
            pass

    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    if draft:
        method["assistant_model"] = transformers.AutoModelForCausalLM.from_pretrained(draft, dtype=torch.float32)

    def decode(ids, count):
        passes, started = Passes(), time.perf_counter()
        output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, streamer=passes, **method)
        ended, (first_at, first_count), tokens = time.perf_counter(), passes[1], output[0, len(ids) :].tolist()
        return tokens[:count], len(tokens) - first_count, ended - first_at, ended - started

    yield decode


@contextlib.contextmanager
def by_llama_cpp(command, log):
    """The times are the server's own, so HTTP costs it nothing."""
    import requests

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def is_ready():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health").ok

    def decode(ids, count):
        job = {"prompt": ids, "n_predict": count, "temperature": 0, "samplers": ["top_k"], "top_k": 1}
        job |= {"cache_prompt": False, "return_tokens": True}
        response = requests.post(f"http://127.0.0.1:{port}/completion", json=job)
        response.raise_for_status()
        tokens, times = response.json()["tokens"], response.json()["timings"]
        return (
            tokens,
            len(tokens) - 1,
            times["predicted_ms"] / 1000,
            (times["prompt_ms"] + times["predicted_ms"]) / 1000,
        )

    with Path(log).open("w") as output:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output)
    try:
        while not is_ready():
            if server.poll() is not None:
                raise SystemExit(f"llama-server has stopped. See {log}.")
            time.sleep(0.2)
        yield decode
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def by_openvino(target, draft, tree, in_float32, end_tokens):
    import numpy as np
    import openvino
    import openvino_genai as genai

    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    precision = exact if in_float32 else {}
    drafting = {"draft_model": genai.draft_model(draft, "CPU", **precision)} if tree else {}
    pipeline = genai.LLMPipeline(target, "CPU", scheduler_config=genai.SchedulerConfig(), **drafting, **precision)

    def decode(ids, count):
        settings = genai.GenerationConfig(max_new_tokens=count)
        settings.stop_token_ids, settings.eos_token_id = set(end_tokens), min(end_tokens)
        if tree:
            depth, width, nodes = tree
            settings.num_assistant_tokens = nodes - 1
            if width > 1:
                settings.tree_depth, settings.branching_factor = depth, width
        started = time.perf_counter()
        result = pipeline.generate(openvino.Tensor(np.array([ids], np.int64)), settings)
        seconds, tokens = time.perf_counter() - started, result.tokens[0]
        return tokens, len(tokens) - 1, seconds - result.perf_metrics.get_ttft().mean / 1000, seconds

    yield decode


TOOLS = {"jspec": by_jspec, "transformers": by_transformers, "llama.cpp": by_llama_cpp, "OpenVINO": by_openvino}


def measure(tool, arguments, prompts, count):
    with TOOLS[tool](**arguments) as decode:
        decode(prompts[0][-16:], 8)  # Touches every weight.
        return [decode(ids, count) for ids in prompts]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(measure(**json.load(sys.stdin))))
