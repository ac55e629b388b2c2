"""Serves a target and its head with OpenVINO GenAI, which has no server of its own. This file does not need jspec.

It decodes greedily, one request at a time. Its paths, and its names for token ids and for acceptance, are vLLM's,
so `jspec bench --endpoint` can measure it.
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

PATHS = "This server has only /v1/models, /v1/completions and /detokenize."
MOST_BYTES = 16_000_000  # In a request.
OBEYED = ("model", "prompt", "max_tokens", "stop_token_ids", "ignore_eos", "return_token_ids", "skip_special_tokens")
IDLE_WHEN_GREEDY = ("seed", "top_k", "top_p", "min_p")
# Any other setting is refused, unless it has the value that changes nothing.
NEUTRAL = {"temperature": 0, "n": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
NEUTRAL |= {"stream": False, "echo": False, "add_special_tokens": False}


class Pipeline:
    def __init__(self, options: argparse.Namespace):
        exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        precision = exact if options.float32 else {}
        self.options = options
        self.genai = openvino_genai.LLMPipeline(
            options.target,
            options.device,
            draft_model=openvino_genai.draft_model(options.head, options.device, **precision),
            scheduler_config=openvino_genai.SchedulerConfig(),
            **precision,
        )
        config = json.loads(Path(options.target, "config.json").read_bytes())
        self.vocab_size, self.max_length = config["vocab_size"], config["max_position_embeddings"]

    def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        for key, value in request.items():
            if key not in OBEYED + IDLE_WHEN_GREEDY and value not in (None, [], NEUTRAL.get(key)):
                raise ValueError(f"This server decodes greedily, and does not support {key} = {value}.")
        tokenizer, prompt = self.genai.get_tokenizer(), request["prompt"]
        ids = tokenizer.encode(prompt).input_ids.data[0].tolist() if isinstance(prompt, str) else prompt
        if not ids or not all(isinstance(token, int) and 0 <= token < self.vocab_size for token in ids):
            raise ValueError("The prompt must be a text, or a list of the model's token ids.")
        settings = self.settings(request)
        if len(ids) + settings.max_new_tokens > self.max_length:
            raise ValueError(f"The maximum context length is {self.max_length} tokens.")

        result = self.genai.generate(openvino.Tensor(np.array([ids], np.int64)), settings)
        tokens = result.tokens[0]
        # The first entry is the prefill's token. Each of the others counts the tokens of one round.
        accepted = [
            count - 1 for count in result.extended_perf_metrics.main_model_metrics.raw_metrics.m_batch_sizes[1:]
        ]
        has_ended = not settings.ignore_eos and tokens[-1] in settings.stop_token_ids
        choice = {
            "index": 0,
            "text": tokenizer.decode(tokens, skip_special_tokens=request.get("skip_special_tokens", True)),
            "finish_reason": "stop" if has_ended else "length",
            "prompt_token_ids": ids,
            "token_ids": tokens,
        }
        rounds = {
            "num_spec_tokens": self.options.depth,
            "num_spec_steps": len(accepted),
            "num_accepted_draft_tokens": sum(accepted),
            "per_step_accepted": accepted,
        }
        return {
            "object": "text_completion",
            "model": self.options.name,
            "choices": [choice],
            "usage": {"prompt_tokens": len(ids), "completion_tokens": len(tokens)},
            "metrics": {"speculative_decoding": rounds},
        }

    def detokenize(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"prompt": self.genai.get_tokenizer().decode(request["tokens"])}

    def settings(self, request: dict[str, Any]) -> Any:
        settings, options = openvino_genai.GenerationConfig(), self.options
        settings.max_new_tokens = request.get("max_tokens") or 16
        ends = {*(request.get("stop_token_ids") or ()), *(() if request.get("ignore_eos") else options.end_tokens)}
        # If eos_token_id is left unset, the head's own ends its drafts.
        settings.stop_token_ids, settings.eos_token_id, settings.ignore_eos = ends, min(ends, default=-1), not ends
        settings.num_assistant_tokens = options.nodes - 1
        if options.width > 1:
            settings.tree_depth, settings.branching_factor = options.depth, options.width
        return settings


def handler_for(pipeline: Pipeline) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path != "/v1/models":
                return self.refuse(404, PATHS)
            model = {"id": pipeline.options.name, "object": "model", "owned_by": "openvino"}
            self.send(200, {"object": "list", "data": [model | {"max_model_len": pipeline.max_length}]})

        def do_POST(self) -> None:
            respond = {"/v1/completions": pipeline.complete, "/detokenize": pipeline.detokenize}.get(self.path)
            if respond is None:
                return self.refuse(404, PATHS)
            try:
                if not 0 < (size := int(self.headers["Content-Length"])) <= MOST_BYTES:
                    return self.refuse(413, f"A request must have from 1 to {MOST_BYTES} bytes.")
                self.send(200, respond(json.loads(self.rfile.read(size))))
            except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
                self.refuse(400, f"{type(error).__name__}: {error}")

        def refuse(self, status: int, message: str) -> None:
            self.send(status, {"error": {"message": message}})

        def send(self, status: int, value: Any) -> None:
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("target", "head"):
        parser.add_argument(folder, help="a folder that optimum-cli wrote")
    parser.add_argument("--name", required=True, help="the model's name in /v1/models")
    for size in ("--depth", "--width", "--nodes"):
        parser.add_argument(size, type=int, required=True, help="of the tree, as in jspec")
    parser.add_argument("--end-tokens", type=int, nargs="*", default=[], help="the ids that end a reply")
    parser.add_argument("--float32", action="store_true", help="compute and cache in float32")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    HTTPServer.request_queue_size = 1024  # Requests wait their turn. Beyond the default of 5 they would be cut off.
    server = HTTPServer((options.host, options.port), handler_for(Pipeline(options)))
    print(f"Listening on http://{options.host}:{options.port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
