"""The record of how a corpus is written, for `jspec corpus` and the [corpus] of an experiment."""

import re
from dataclasses import dataclass
from typing import ClassVar

from jspec.common.errors import JspecError
from jspec.common.options import group, optional_group
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.data.corpus import Corpus
from jspec.models.outline import Outline
from jspec.servers.client import Endpoint
from jspec.storage.files import PathLike
from jspec.workflows.options import MethodOptions, PromptFile


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    config: CorpusConfig = group(CorpusConfig)
    file: PromptFile = group(PromptFile)
    method: MethodOptions = group(MethodOptions)
    server: Endpoint | None = optional_group(Endpoint, url="endpoint", model="endpoint_model")
    tokens: int | None = None
    """Supervised tokens to reach. A larger number extends an existing corpus. The default takes every prompt once."""
    shard: str = "0/1"
    """I/N writes part I of N. All N parts can write to one folder at once. Count from 0 or from 1."""
    batch_size: int | None = None
    """Samples written at once. The default is 32 on a CPU and 64 on a GPU."""
    prefill_chunk: int | None = None
    """Prompt tokens per pass. The default is 32 on a CPU and 512 on a GPU. Long prompts gain from more."""
    cache_tokens: int | None = None
    """The size of the engine's pool of pages. The default is what the batch can need and memory allows."""
    feature_folder: str | None = None
    """Also store the target's features here. Training with the same folder then need not run the target."""
    feature_taps: tuple[int, ...] | None = None
    """The layers to store. The default is EAGLE-3's."""

    shipped_drafter: ClassVar[str] = "none"  # A drafter pays only on a GPU, at small batch sizes.

    def build(self, target: Outline, out: PathLike) -> Corpus:
        if not (shard := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", self.shard)):
            raise JspecError(f"shard must be I/N, such as 0/4, not {self.shard!r}.")
        is_plain = any(
            self.method == MethodOptions(drafter="none", verifier=verifier, kernel=self.method.kernel)
            for verifier in (None, "match")
        )
        return build_corpus(
            target, self.tokens, self.file.prompts, self.config, out=out, batch_size=self.batch_size,
            kernel=self.method.kernel if is_plain else "auto", feature_folder=self.feature_folder,
            feature_taps=self.feature_taps, column=self.file.column, bad_rows=self.file.bad_rows,
            shard=(int(shard[1]), int(shard[2])), endpoint=self.server, prefill_chunk=self.prefill_chunk,
            decoder=None if is_plain else self.method.build_decoder(target), cache_tokens=self.cache_tokens,
        )  # fmt: skip
