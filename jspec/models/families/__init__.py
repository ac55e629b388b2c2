"""One file for each family of targets."""

from jspec.models.families.gemma3 import Gemma3
from jspec.models.families.glm4_moe import Glm4Moe
from jspec.models.families.gpt2 import GPT2
from jspec.models.families.gpt_oss import GptOss
from jspec.models.families.granite_moe import GraniteMoe
from jspec.models.families.llama import Llama
from jspec.models.families.mimo import MiMo
from jspec.models.families.qwen3_5 import Qwen35
from jspec.models.families.qwen3_moe import Qwen3Moe
from jspec.models.model import Model

# By a config's model_type.
FAMILIES: dict[str, type[Model]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
    "gpt2": GPT2,
    "qwen3_moe": Qwen3Moe,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), Qwen35),
    **dict.fromkeys(("gemma3", "gemma3_text"), Gemma3),
    "gpt_oss": GptOss,
    "glm4_moe": Glm4Moe,
    "mimo": MiMo,
    "granitemoe": GraniteMoe,
}
