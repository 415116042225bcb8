"""The wiring and the training loop."""
