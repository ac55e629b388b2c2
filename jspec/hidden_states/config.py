"""The options that take the target's hidden states from outside jspec."""

from dataclasses import dataclass

from jspec.common.errors import require
from jspec.common.options import Location
from jspec.servers.client import check_key_variable


@dataclass(frozen=True)
class HiddenStatesConfig:
    """Where the target's hidden states come from, if jspec is not to run its layers."""

    hidden_states: Location | None = None
    """A folder of files that vLLM wrote, the URL of a vLLM server that extracts them, or 'transformers'."""
    hidden_states_folder: Location | None = None
    """With a URL: the server's shared_storage_path, as this machine sees it. Nothing outside it is read or deleted."""
    hidden_states_layers: tuple[int, ...] | None = None
    """The layer ids that vLLM was given. The default is the head's taps, and the target's number of layers."""
    hidden_states_model: str | None = None
    """With a URL: the name that the server has for the target. The default is its only model."""
    hidden_states_key: str | None = None
    """With a URL: the environment variable that holds the server's key. The default is OPENAI_API_KEY."""

    def __post_init__(self) -> None:
        for name in ("hidden_states_folder", "hidden_states_model", "hidden_states_key"):
            require(self.is_url or getattr(self, name) is None, f"{name} is only used if hidden_states is a URL.")
        require(
            not (self.is_url and {"@", "?"} & {*str(self.hidden_states)}),  # Results store their options.
            "The URL of hidden_states must hold no password or key. Name the key's variable with hidden_states_key.",
        )
        if self.hidden_states_key is not None:
            check_key_variable(self.hidden_states_key, "hidden_states_key")
        require(
            not self.is_url or self.hidden_states_folder,
            "vLLM hands over hidden states as files. Set hidden_states_folder to its shared_storage_path.",
        )
        require(
            self.hidden_states_layers is None or self.hidden_states not in (None, "transformers"),
            "hidden_states_layers is only used if hidden_states is a folder or a URL.",
        )

    @property
    def is_url(self) -> bool:
        """Whether they come from a server."""
        return "://" in str(self.hidden_states)
