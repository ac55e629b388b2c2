"""From a trained head to the tools and engines that serve it."""
