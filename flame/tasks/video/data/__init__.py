"""Captioned clips: finding, decoding and caching them, and the rows that they become."""
