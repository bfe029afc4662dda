"""From a call to a result: modes, orders and batches of points."""
