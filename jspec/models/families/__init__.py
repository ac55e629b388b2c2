"""One file for each family of targets."""

from jspec.models.families.gpt2 import GPT2
from jspec.models.families.llama import Llama
from jspec.models.model import Model

FAMILIES: dict[str, type[Model]] = {"llama": Llama, "mistral": Llama, "qwen2": Llama, "qwen3": Llama, "gpt2": GPT2}
