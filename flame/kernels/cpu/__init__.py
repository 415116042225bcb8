"""Kernels that serve only CPUs."""
