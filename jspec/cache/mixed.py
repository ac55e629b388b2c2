from jspec.cache.keys_values import experts_used

__all__ = ["experts_used"]
