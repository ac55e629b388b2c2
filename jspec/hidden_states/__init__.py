"""The target's hidden states for finished samples: where they come from, and how they are stored."""
