"""SGLang."""

from jspec.common.console import warn
from jspec.common.errors import require
from jspec.core.settings import Settings
from jspec.servers.server import Server


class SGLang(Server):
    kind = "sglang"

    def check_settings(self, settings: Settings) -> None:
        require(
            settings.repetition_penalty == 1,
            "SGLang's repetition penalty leaves out the prompt's tokens, and jspec's counts them. "
            "Use --repetition-penalty 1, or another server.",
        )
        if settings.temperature > 0:
            warn("SGLang uses the seed only if it was started with --enable-deterministic-inference.", once=True)

    def detokenize(self, ids: list[int]) -> str:
        return self.client.call("detokenize", {"model": self.model, "tokens": ids}, lambda found: found["text"])

    def source(self) -> str:
        return self.client.call("/model_info", None, lambda found: found["model_path"])
