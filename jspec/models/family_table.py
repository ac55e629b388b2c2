"""The family that runs each `model_type`. Families are named and not imported, since they build on this package."""

from typing import Any

from jspec.core.plugins import find

_BUILT_IN = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "llama:Llama"),
    "gpt2": "gpt2:GPT2",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen3_5:Qwen35"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "gemma3:Gemma3"),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), "gemma4:Gemma4"),
    "smollm3": "smollm3:SmolLM3",
    "gpt_oss": "gpt_oss:GptOss",
    "glm4_moe": "glm4_moe:Glm4Moe",
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "deepseek:DeepSeek"),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "deepseek:SparseDeepSeek"),
    "mimo": "mimo:MiMo",
    "granitemoe": "granite_moe:GraniteMoe",
}
# A subclass of `Model`, or its `module:Class` or `path/file.py:Class`. Users add their own.
FAMILIES: dict[str, Any] = {model_type: f"jspec.models.families.{name}" for model_type, name in _BUILT_IN.items()}


def family_of(model_type: str) -> Any:
    family = FAMILIES[model_type]
    return find("family", family, {}).build if isinstance(family, str) else family
