"""The options of corpus building."""

import re
from dataclasses import dataclass

from jspec.common.errors import JspecError, require
from jspec.common.option_groups import group
from jspec.corpus.build import build_corpus
from jspec.corpus.config import CorpusConfig
from jspec.data.corpus import Corpus
from jspec.data.tally import BadRows
from jspec.models.outline import Outline
from jspec.servers.client import Endpoint
from jspec.storage.files import PathLike
from jspec.workflows.options import MethodOptions


@dataclass(frozen=True)
class WritingMethod(MethodOptions):
    drafter: str = "none"
    """A drafter to write with, as for `jspec bench`. It pays on a GPU at small batch sizes."""

    def __post_init__(self) -> None:
        if self.drafter == "none" and self.draft:
            object.__setattr__(self, "drafter", "head")


@dataclass(frozen=True)
class ServerOptions:
    endpoint: str | None = None
    """Have this OpenAI-compatible server, which must run the target, write the replies."""
    endpoint_model: str | None = Endpoint.model
    """The name that it serves the target under. The default is its only model, or the target's name."""
    concurrency: int = Endpoint.concurrency
    """Requests in flight at once."""
    timeout: float = Endpoint.timeout
    """Seconds of silence after which a request is tried again."""
    retries: int = Endpoint.retries
    """Further tries for each request before the run stops."""
    key_variable: str = Endpoint.key_variable
    """The environment variable that holds the server's key."""

    def server(self) -> Endpoint | None:
        if self.endpoint is None:
            require(
                self == ServerOptions(),
                "endpoint_model, concurrency, timeout, retries and key_variable need an endpoint.",
            )
            return None
        return Endpoint(
            self.endpoint, self.endpoint_model, self.concurrency, self.timeout, self.retries, self.key_variable
        )


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    config: CorpusConfig = group(CorpusConfig)
    method: WritingMethod = group(WritingMethod)
    server: ServerOptions = group(ServerOptions)
    tokens: int | None = None
    """Supervised tokens to reach. A larger number extends an existing corpus. The default takes every prompt once."""
    prompts: str | None = None
    """A file, a folder, a pattern or an hf://datasets/ path. With none, the target writes the user turns too."""
    column: str | None = None
    """Where a row's prompt or conversation is, if the usual names do not say."""
    bad_rows: BadRows = "refuse"
    """skip leaves out the rows that cannot be used, and counts them by cause."""
    shard: str = "0/1"
    """I/N writes part I of N. All N parts can write to one folder at once. Count from 0 or from 1."""
    batch_size: int | None = None
    """Samples written at once. The default is 32 on a CPU and 64 on a GPU, or fewer if memory is short."""
    prefill_chunk: int | None = None
    """Prompt tokens per pass. The default is 32 on a CPU and 512 on a GPU. Long prompts gain from more."""
    feature_folder: str | None = None
    """Also store the target's features here. Training with the same folder then need not run the target."""
    feature_taps: tuple[int, ...] | None = None
    """The layers to store. The default is EAGLE-3's."""

    def build(self, target: Outline, out: PathLike) -> Corpus:
        if not (shard := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", self.shard)):
            raise JspecError(f"shard must be I/N, such as 0/4, not {self.shard!r}.")
        is_plain = self.method == WritingMethod(kernel=self.method.kernel)
        return build_corpus(
            target, self.tokens, self.prompts, self.config, out=out, batch_size=self.batch_size,
            kernel=self.method.kernel if is_plain else "auto", feature_folder=self.feature_folder,
            feature_taps=self.feature_taps, column=self.column, bad_rows=self.bad_rows,
            shard=(int(shard[1]), int(shard[2])), endpoint=self.server.server(), prefill_chunk=self.prefill_chunk,
            decoder=None if is_plain else self.method.build_decoder(target),
        )  # fmt: skip
