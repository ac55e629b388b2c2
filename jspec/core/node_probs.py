"""The one pipeline from the target's logits to a token, for a prompt's first token and for every node of a tree.

    logits -> `logits_after` -> repetition penalty -> temperature, top-k, top-p -> `draw`

Everything that reads the target's logits starts from `logits_after`. A step that must hold for all of them, such as a
grammar, belongs there, and can read the node's own text from `text_to`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, static
from jspec.core.control_flow import ControlFlow
from jspec.core.sampling import any_row, argmax, distribution, draw, penalise
from jspec.core.sequences import NO_TOKEN, Sequences
from jspec.core.tree import Tree


class NodeProbs(Record):
    """The `target_probs` that a verifier is given. Called with a node, it computes the target's distribution [V] after
    that node, under the request's settings. At temperature 0 that is a point mass, so read `log_probs` for more.
    """

    row: Sequences
    """The row's `tokens` [S] so far, their `length`, and its `sampling` settings."""
    tree: Tree
    """The row's tree."""
    logits: Float[Array, "N V"]
    """[N, V], the target's own logits after each node, before any penalty or temperature."""
    most_children: int | None = static(None)
    """The tree's width."""
    hidden: Float[Array, "N H"] | None = None
    """[N, H], the target's last hidden state at each node, after its final norm."""
    control_flow: ControlFlow = static("loops")
    """The form of the round's loops."""

    def text_to(self, node: Array) -> Int[Array, "text"]:
        """The row's tokens, and then the path below the root down to `node`. Negative entries are gaps."""
        if self.tree.size == 1:  # Joining an empty path would cost a GPU a launch.
            return self.row.tokens
        on_path = self.tree.ancestors()[node] & (jnp.arange(self.tree.size) > 0)
        return jnp.concatenate([self.row.tokens, jnp.where(on_path, self.tree.tokens, NO_TOKEN)])

    def logits_after(self, node: Array) -> Float[Array, "V"]:
        """[V], the logits after `node`, before the request's sampling settings."""
        return self.logits[node]

    def log_probs(self, node: Array) -> Float[Array, "V"]:
        """[V], the log-softmax of `logits_after(node)`."""
        return jax.nn.log_softmax(self.logits_after(node))

    def score(self, node: Array, token: Array) -> Float[Array, "2"]:
        """[2], the log-probability of `token` after `node`: the model's own, and that under the request's settings."""
        return jnp.stack([jax.nn.log_softmax(self.logits[node])[token], jnp.log(self(node)[token])])

    def __call__(self, node: Array) -> Float[Array, "V"]:
        """[V], the distribution after `node`."""
        sampling = self.row.sampling
        penalised = penalise(self.logits_after(node), self.text_to(node), sampling)
        return distribution(penalised, sampling, self.control_flow)

    @jax.named_scope("if_sampled")
    def draw(self, key: Array, position: Array, node: Array) -> Int[Array, ""]:
        """`jspec.draw` with this `key` and `position` after `node`. It is cheaper while every row is greedy."""
        sampling = self.row.sampling
        return lax.cond(
            any_row((sampling.temperature > 0) | (sampling.repetition_penalty != 1)),
            lambda: draw(key, position, self(node)),
            lambda: argmax(self.logits_after(node)),
        )
