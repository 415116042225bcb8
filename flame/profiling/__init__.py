"""Profiler traces, memory snapshots and synchronous collectives."""
