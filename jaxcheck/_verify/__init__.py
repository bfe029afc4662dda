"""From differences to a verdict for each leaf, at one point or at many."""
