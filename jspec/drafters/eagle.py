from jspec.heads.eagle_drafter import HEAD_DEPTH, EagleDrafter

__all__ = ["HEAD_DEPTH", "EagleDrafter"]
