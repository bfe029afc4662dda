"""Finding positions of an output that depend on positions of an input where they may not."""
