"""How an engine batches."""

from dataclasses import dataclass

import jax

from jspec.common.errors import require

MAX_ROUNDS_PER_CALL = 16


@dataclass(frozen=True)
class EngineConfig:
    """How an `Engine` batches."""

    batch_size: int | None = None
    """The most requests that run at once. The default is 1, or 16 for a recording and its replay."""
    max_length: int | None = None
    """The longest prompt plus output. The default fits the prompts, within the model's limit."""
    prefill_chunk: int | None = None
    """Tokens per pass, of all the prompts that it reads. The default is 64 on a CPU and 512 on a GPU."""
    rounds_per_call: int = 4
    """Rounds that the device runs before the host looks."""
    overlap: bool = True
    """Let the device run the next rounds while the host handles the last."""
    speculate_up_to: int | None = None
    """Decode plainly while more requests than this are running."""
    adaptive: bool = False
    """Choose among a few trees, and plain decoding, by their measured speed."""
    max_queue: int = 65_536
    """The most requests that may wait."""
    smaller_batches: tuple[int, ...] | None = None
    """The sizes below `batch_size` that a draining batch shrinks to. Each takes time to compile. The default is a
    quarter of `batch_size`, a quarter of that, and so on down to 1. This changes only speed."""
    cache_tokens: int | None = None
    """The tokens that the pool of pages holds, in each data shard. The default is what the prompts can need and memory
    allows."""
    share_prefixes: bool | None = None
    """Read only once what prompts begin with alike. The default is to do so."""

    def __post_init__(self) -> None:
        for name in ("batch_size", "prefill_chunk", "speculate_up_to", "max_queue", "cache_tokens"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"{name} must be at least 1, not {value}.")
        require(
            1 <= self.rounds_per_call <= MAX_ROUNDS_PER_CALL,
            f"rounds_per_call must be from 1 to {MAX_ROUNDS_PER_CALL}, not {self.rounds_per_call}.",
        )
        require(not (self.adaptive and self.speculate_up_to), "Choose adaptive or speculate_up_to, not both.")
        require(
            all(size >= 1 for size in self.smaller_batches or ()),
            f"Each of smaller_batches must be at least 1, not {self.smaller_batches}.",
        )

    @property
    def chunk(self) -> int:
        """`prefill_chunk`, or its default."""
        return self.prefill_chunk or (64 if jax.default_backend() == "cpu" else 512)

    @property
    def compiled_sizes(self) -> list[int]:
        """The batch sizes that are compiled, smallest first."""
        sizes = [self.batch_size or 1]
        if self.smaller_batches is not None:  # A run with few prompts lowers `batch_size`, perhaps below some of these.
            return sorted({size for size in self.smaller_batches if size < sizes[0]}) + sizes
        while sizes[0] > 1:
            sizes.insert(0, max(1, sizes[0] // 4))
        return sizes
