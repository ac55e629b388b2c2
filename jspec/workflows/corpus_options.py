"""The options of corpus building."""

from dataclasses import dataclass

from jspec.common.option_groups import group
from jspec.data.corpus import Corpus
from jspec.devices.kernels import KernelName
from jspec.models.model import Model
from jspec.storage.files import PathLike
from jspec.training.corpus_writer import CorpusConfig, build_corpus


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    config: CorpusConfig = group(CorpusConfig)
    tokens: int
    """Supervised tokens to reach. A larger number extends an existing corpus."""
    prompts: str | None = None
    """A prompt file. With none, the target writes the user turns too."""
    batch_size: int | None = None
    """Samples written at once. The default is 32 on a CPU and 64 on a GPU."""
    kernel: KernelName = "auto"
    feature_folder: str | None = None
    """Also store the target's features here. Training with the same folder then need not run the target."""
    feature_taps: tuple[int, ...] | None = None
    """The layers to store. The default is EAGLE-3's."""

    def build(self, target: Model, out: PathLike) -> Corpus:
        return build_corpus(
            target, self.tokens, self.prompts, self.config, out=out, batch_size=self.batch_size, kernel=self.kernel,
            feature_folder=self.feature_folder, feature_taps=self.feature_taps,
        )  # fmt: skip
