"""The `[profiling]` section."""

from dataclasses import dataclass

from flame.config.option import option


@dataclass(frozen=True, kw_only=True)
class ProfilingConfig:
    enable_profiling: bool = option(False, "Write a profiler trace of every profile_freq-th step.")
    profile_freq: int = option(10, "Steps between traces, and between snapshots.", at_least=1)
    save_traces_folder: str = option(
        "profile_traces", "Where traces go, within the run folder.", local_path="output"
    )
    enable_memory_snapshot: bool = option(
        False, "Write a memory snapshot every profile_freq steps, and on running out of memory."
    )
    save_memory_snapshot_folder: str = option(
        "memory_snapshot", "Where snapshots go, within the run folder.", local_path="output"
    )
    sync_collectives: bool = option(
        False, "Finish all device work before and after each collective. Slow; for debugging."
    )
