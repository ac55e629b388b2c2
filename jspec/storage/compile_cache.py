"""Compiled programs on disk, so that a later command need not compile them again."""

import contextlib

import jax
from jax._src import compilation_cache, lru_cache

from jspec.common.console import warn
from jspec.storage.files import cache_home


class HealingCache(lru_cache.LRUCache):
    """JAX writes an entry in place and never replaces it, so one that a full disk or a kill cuts short would stay."""

    def get(self, key: str) -> bytes | None:
        if (entry := super().get(key)) is None:
            return None
        try:
            compilation_cache.decompress_executable(entry)
        except Exception:  # zlib's or Zstandard's, whichever JAX found.
            self._remove(key)
            return None
        return entry

    def put(self, key: str, value: bytes) -> None:
        try:
            super().put(key, value)
        except OSError as error:
            self._remove(key)
            warn(f"Compiled programs cannot be kept in {self.path}: {error.strerror or error}.", once=True)

    def _remove(self, key: str) -> None:
        with contextlib.suppress(OSError):  # Another process was first, or the folder is read-only.
            (self.path / f"{key}{lru_cache._CACHE_SUFFIX}").unlink()


def use_compile_cache() -> None:
    """In the folder that JAX was given, or else in jspec's cache. Call it before anything compiles."""
    compilation_cache.LRUCache = HealingCache  # type: ignore[misc]  # JAX has no public way to choose the class.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Dozens of small programs add up.
