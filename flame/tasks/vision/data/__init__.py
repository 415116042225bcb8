"""Samples with images: reading, decoding and packing them."""
