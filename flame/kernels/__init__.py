"""The fused loss and attention."""
