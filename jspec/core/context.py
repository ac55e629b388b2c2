"""What the round tells a drafter when it asks for a tree."""

from jaxtyping import Array, Bool, Int

from jspec.cache.keys_values import LayerView
from jspec.common.pytrees import static
from jspec.core.control_flow import ControlFlow
from jspec.core.coupling import Noise
from jspec.core.ngram_store import NgramStore
from jspec.core.sampling import Sampling


class DraftContext(Sampling):
    """The last argument of `propose`: each row's sampling settings, and what else the round knows. Pass it on to
    `grow`.
    """

    live: Bool[Array, "B"] | None = None
    """Which rows are still decoding. The trees of the others are ignored."""
    target_layers: tuple[LayerView, ...] = ()
    """A `LayerView` for each of the drafter's `reads_layers`, in that order."""
    noise: Noise | None = None
    """For `grow`: the noise that the target will sample with, if the tree is coupled."""
    truth: Int[Array, "B P"] | None = None
    """For `grow`, in a diagnosis: the tokens that really followed. It ranks those, in place of growing a tree."""
    control_flow: ControlFlow = static("loops")
    """The form of the round's loops."""
    shared: NgramStore | None = None
    """For `ngram`: what all requests have lately written, if the drafter has `shared_tokens`."""

    @classmethod
    def of(cls, sampling: Sampling) -> "DraftContext":
        """`sampling` as a context. Outside a round, bare settings will do."""
        return sampling if isinstance(sampling, cls) else cls(**vars(sampling))

    @property
    def sampling(self) -> Sampling:
        """The settings alone."""
        return Sampling(self.temperature, self.top_k, self.top_p, self.repetition_penalty)
