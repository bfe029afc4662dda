"""Reading a train step from its jaxpr: its optimiser, its gradient and its loss."""
