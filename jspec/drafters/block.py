from jspec.heads.block_drafter import BlockDrafter

__all__ = ["BlockDrafter"]
