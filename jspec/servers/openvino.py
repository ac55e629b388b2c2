"""The server that `jspec export --for openvino` writes. It has vLLM's paths and fields."""

from jspec.common.errors import require
from jspec.core.settings import Settings
from jspec.data.turn import Turn
from jspec.servers.server import Json
from jspec.servers.vllm import VLLM
from jspec.storage.identity import without


class OpenVINO(VLLM):
    kind, is_serial = "openvino", True

    def check_settings(self, settings: Settings) -> None:
        require(
            settings.temperature == 0 and settings.repetition_penalty == 1,
            "The server of an OpenVINO export decodes only greedily. Leave out temperature and repetition_penalty.",
        )

    def request(self, turn: Turn) -> tuple[str, Json]:
        """It has no stop strings, so a reply runs on, and is cut afterwards."""
        path, body = super().request(turn)
        return path, without(body, "stop")
