"""A released import path. The code is in flame.tasks.vision."""
