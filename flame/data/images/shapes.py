"""A released import path."""

from flame.tasks.vision.data.shapes import draw_shapes

__all__ = ["draw_shapes"]
