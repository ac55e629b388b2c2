"""vLLM. It applies every setting as jspec does, under the names that `Server` sends."""

from jspec.servers.server import Server


class VLLM(Server):
    kind = "vllm"

    def detokenize(self, ids: list[int]) -> str:
        return self.client.call("/detokenize", {"model": self.model, "tokens": ids}, lambda found: found["prompt"])
