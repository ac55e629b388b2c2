# first_child.py
import jax
import jax.numpy as jnp

import jspec


class FirstChild(jspec.Verifier):
    def verify(self, key, position, tree, target_probs):
        def visit(carry):
            node, _, _ = carry
            children, probs = tree.children(node), target_probs(node)
            child = children.argmax()
            token = tree.tokens[child]
            accepted = children.any() & (jspec.uniform(key, position, node) < probs[token])
            # After a rejection, the token is drawn from what is left.
            left = jnp.where(children.any(), probs.at[token].set(0), probs)
            return jnp.where(accepted, child, node), left, accepted

        start = jnp.int32(0), target_probs(0), True
        node, left, _ = jax.lax.while_loop(lambda carry: carry[2], visit, start)
        return node, jspec.draw(key, position + tree.depths()[node] + 1, left)
