"""An H100 that computes nothing, on which torch's real CUDA host code runs. See docs/gpus.md."""
