from jspec.models.parts import separate_mlps

__all__ = ["separate_mlps"]
