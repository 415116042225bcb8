"""From records to batches: shuffling, lanes, mixing, packing and the saved position."""
