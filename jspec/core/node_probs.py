"""The one pipeline from the target's logits to a token, for a prompt's first token and for every node of a tree.

    raw logits -> a user's logits function -> repetition penalty -> temperature, top-k, top-p -> `draw`

The user's function is applied to all nodes before a verifier sees any, so it holds whatever the verifier reads.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jspec.common.pytrees import Record, static
from jspec.core.control_flow import ControlFlow
from jspec.core.logits_function import LogitsFunction, at_every_node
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
    """[N, V], the logits after each node, with the `logits_function` applied but no penalty or temperature."""
    most_children: int | None = static(None)
    """The tree's width."""
    hidden: Float[Array, "N H"] | None = None
    """[N, H], the target's last hidden state at each node, after its final norm."""
    control_flow: ControlFlow = static("loops")
    """The form of the round's loops."""
    raw_logits: Float[Array, "N V"] | None = None
    """[N, V], the target's own, if a logits function has changed them."""

    def changed_by(self, function: LogitsFunction | None) -> "NodeProbs":
        """For the round: a whole batch of these, after the decoder's logits `function`."""
        if function is None:
            return self
        changed = jax.vmap(partial(at_every_node, function))(self.row, self.tree, self.logits)
        return self.replace(logits=changed, raw_logits=self.logits)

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
        """[V], the log-softmax of the logits after `node`."""
        return jax.nn.log_softmax(self.logits_after(node))

    def score(self, node: Array, token: Array) -> Float[Array, "2"]:
        """[2], the log-probability of `token` after `node`: the target's own, and that at the pipeline's end."""
        raw = self.logits if self.raw_logits is None else self.raw_logits
        return jnp.stack([jax.nn.log_softmax(raw[node])[token], jnp.log(self(node)[token])])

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
