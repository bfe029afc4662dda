"""What else may explain a measurement. The driver lists these, and holds each to its terms."""
