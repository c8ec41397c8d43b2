"""From a graph's outputs to an explanation."""
