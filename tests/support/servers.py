"""Stand-ins on loopback for vLLM 0.36.0, SGLang 1.0.1, llama-server f5e6915 and a plain OpenAI server.

Each follows its server's source in the paths and fields that it has, what it defaults, and what it silently ignores.
"""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

KINDS = "vllm", "sglang", "llama.cpp"  # Those that exchange token ids. The fourth is "openai".

# The sampling fields that each reads, with their defaults. vLLM's are as a generation_config.json might set them.
_OPENAI = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "seed": None}
DEFAULTS = {
    "openai": _OPENAI,
    "vllm": _OPENAI | {"top_p": 0.8, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05, "presence_penalty": 1.5},
    "sglang": _OPENAI | {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "llama.cpp": _OPENAI | {
        "temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05, "repeat_penalty": 1.0, "repeat_last_n": 64,
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    },
}  # fmt: skip


class Rejected(Exception):
    """A status, and a message."""


class StandIn(ThreadingHTTPServer):
    """A test may set any of its attributes. Its model is `next_token(ids)`, whatever the sampling settings."""

    request_queue_size = 128

    def __init__(self, kind, target, next_token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.kind, self.url, self.lock = kind, f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.tokenizer, self.end_tokens = target.tokenizer, target.end_tokens
        self.vocab_size, self.hidden_size, self.context = target.vocab_size, target.hidden_size, target.max_positions
        self.model = self.source = target.origin.name
        self.next_token = next_token or self._backwards
        self.authorization = None  # The header that it demands.
        self.keys = []  # The Authorization header of each request.
        self.moved_to = None  # An address that it redirects to.
        self.requests = []  # The body of each request to generate.
        self.applied = []  # For each, the sampling settings that it would use.
        # What goes wrong with the next of those: a status, "stall", "cut", "half", "abort", or a plain server's choice.
        self.faults = []
        self.decorate = lambda body, ids, response: None
        self.active = self.most_active = 0

    def _backwards(self, ids):
        """Under the tiny template, the user's last message backwards. After any other ids, the first two again."""
        user, bot = (self.tokenizer.special_tokens[name] for name in ("<user>", "<bot>"))
        if bot not in ids:
            return self.end_tokens[0] if len(ids) > 2 and ids[-2:] == ids[:2] else ids[ids[-1] == ids[0]]
        start = len(ids) - ids[::-1].index(bot)
        message = ids[start - ids[:start][::-1].index(user) : start - 2]
        return [*message[::-1], *self.end_tokens[:1] * len(ids)][len(ids) - start]

    def paths(self):
        own = {
            "vllm": {"/detokenize": lambda body: {"prompt": self._text(body["tokens"])}},
            "sglang": {
                "/v1/detokenize": lambda body: {"text": self._text(body["tokens"])},
                "/model_info": lambda _: {"model_path": self.source},
            },
            "llama.cpp": {
                "/detokenize": lambda body: {"content": self._text(body["tokens"])},
                "/completion": self._llama_completion,
            },
        }
        shared = {"/v1/models": self._models, "/v1/completions": self._completion, "/v1/chat/completions": self._chat}
        return shared | own.get(self.kind, {})

    def _text(self, ids, special=True):
        return self.tokenizer.decode(ids, special)

    def _models(self, _):
        meta = {"n_vocab": self.vocab_size, "n_ctx": self.context, "n_embd": self.hidden_size}
        card = {
            "vllm": {"owned_by": "vllm", "root": self.source, "max_model_len": self.context},
            "sglang": {"owned_by": "sglang", "root": self.model, "max_model_len": self.context},
            "llama.cpp": {"owned_by": "llamacpp", "aliases": [], "meta": meta},
            "openai": {"owned_by": "someone"},
        }
        return {"data": [{"id": self.model} | card[self.kind]]}

    def _generate(self, body, prompt, most):
        """The new ids, their text, and the token or string that ended them. That is None at a limit on length."""
        self.applied.append({name: body.get(name, default) for name, default in DEFAULTS[self.kind].items()})
        has_extras = self.kind in ("vllm", "sglang")
        if self.kind == "vllm" and body["model"] != self.model:
            raise Rejected(404, f"The model `{body['model']}` does not exist.")
        if len(prompt) + (most if has_extras else 1) > self.context:
            raise Rejected(400, f"This model's maximum context length is {self.context} tokens.")
        ends = [*self.end_tokens, *((has_extras and body.get("stop_token_ids")) or ())]
        ids, special = [], has_extras and not body.get("skip_special_tokens", True)
        while len(ids) < min(most, self.context - len(prompt)):
            ids.append(self.next_token(prompt + ids))
            if ids[-1] in ends:
                return ids, self._text(ids[:-1], special), ids[-1]
            text = self._text(ids, special)
            if stop := next((one for one in body.get("stop") or () if one in text), None):
                return ids, text[: text.index(stop)], stop
        return ids, self._text(ids, special), None

    def _completion(self, body):
        ids, text, stop = self._generate(body, body["prompt"], body.get("max_tokens", 16))
        choice = {"text": text, "finish_reason": "length" if stop is None else "stop"}
        if self.kind in ("vllm", "sglang"):
            choice["token_ids"] = ids if body.get("return_token_ids") else None
            choice["stop_reason" if self.kind == "vllm" else "matched_stop"] = stop
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": len(ids)}
        return self._decorated(body, ids, {"model": self.model, "choices": [choice], "usage": usage})

    def _chat(self, body):
        """It formats the messages by its own template."""
        if self.kind == "vllm" and body.get("tools") and body.get("tool_choice", "auto") == "auto":
            raise Rejected(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser')
        response = self._completion(body | {"prompt": self.tokenizer.encode_chat(body["messages"])})
        response["choices"][0]["message"] = {"role": "assistant", "content": response["choices"][0].pop("text")}
        return response

    def _llama_completion(self, body):
        prompt = body["prompt"]
        ids, text, stop = self._generate(body, prompt, body.get("n_predict", body.get("max_tokens", self.context)))
        response = {
            "content": text,
            "tokens": ids if body.get("return_tokens") else [],
            "model": self.model,
            "tokens_predicted": len(ids),
            "tokens_evaluated": len(prompt),
            "truncated": len(prompt) + len(ids) >= self.context,
            "stop_type": "limit" if stop is None else "word" if isinstance(stop, str) else "eos",
            "generation_settings": self.applied[-1],
            "timings": {"prompt_n": len(prompt), "predicted_n": len(ids)},
        }
        return self._decorated(body, ids, response)

    def _decorated(self, body, ids, response):
        self.decorate(body, ids, response)
        return response


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._respond(None, None)

    def do_POST(self):
        server, body, fault = self.server, json.loads(self.rfile.read(int(self.headers["content-length"]))), None
        if "completion" in self.path:
            with server.lock:
                fault = server.faults.pop(0) if server.faults else None
                server.requests.append(body)
                server.active += 1
                server.most_active = max(server.most_active, server.active)
            time.sleep(1.5 if fault == "stall" else 0.01)
            with server.lock:
                server.active -= 1
        with contextlib.suppress(ConnectionError):  # The client has given up.
            self._respond(body, fault)

    def _respond(self, body, fault):
        server, path, key = self.server, urlsplit(self.path).path, self.headers["authorization"]
        server.keys.append(key)
        if server.moved_to:
            return self._send(307, "", location=server.moved_to + path)
        try:
            if server.authorization not in (None, key):
                raise Rejected(401, f"{key} is wrong")
            if path not in server.paths():
                raise Rejected(404, f"There is no {self.path}")
            if isinstance(fault, int):
                raise Rejected(fault, f"No, for {self.path} with {key}")
            response = server.paths()[path](body)
        except Rejected as rejected:
            return self._send(rejected.args[0], json.dumps({"error": {"message": rejected.args[1]}}))
        if fault == "abort" or isinstance(fault, dict):
            changes = {"finish_reason": "abort"} if fault == "abort" else fault
            response = {"choices": [response.get("choices", [{}])[0] | changes]}
        text = json.dumps(response)
        self._send(200, text[:30] if fault in ("cut", "half") else text, len(text) if fault == "cut" else None)

    def _send(self, status, text, length=None, location=None):
        self.send_response(status)
        if location:
            self.send_header("location", location)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(length or len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(kind, target, next_token=None):
    with StandIn(kind, target, next_token) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
