"""The data stream."""
