# bigram.py
from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jspec


@dataclass(frozen=True)
class BigramConfig:
    trust: float = 0.3
    """The estimated chance that a remembered token is right."""


class Bigram(jspec.Drafter):
    def __init__(self, config: BigramConfig, target):
        self.config, self.vocab_size = config, target.vocab_size

    def init(self, spec):
        """The table of successors, and the root. Every array is batch-first."""
        return jnp.full((spec.batch, self.vocab_size), -1), jnp.zeros(spec.batch, jnp.int32)

    def observe(self, state, commit):
        """A commit is an accepted path or a chunk of the prompt. Only `count` of its tokens are real."""

        def remember(table, tokens, following, count):
            def one(index, table):
                return table.at[tokens[index]].set(following[index])

            return jax.lax.fori_loop(0, count, one, table)

        return jax.vmap(remember)(state[0], commit.tokens, commit.following(), commit.count), commit.next_token

    def propose(self, key, state, shape, sampling):
        table, root = state
        chain = [root]
        for _ in range(shape.nodes - 1):
            chain.append(table[jnp.arange(len(root)), chain[-1]])
        tokens, depths = jnp.stack(chain, axis=1), jnp.arange(shape.nodes)
        tree = jspec.Tree.chain(tokens, valid=(tokens >= 0) & (depths <= shape.depth))
        return tree.replace(scores=tree.scores + depths * jnp.log(self.config.trust)), state
