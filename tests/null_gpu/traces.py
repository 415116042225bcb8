"""Reading what the null GPU has traced."""

from collections import defaultdict


def last_step(trace):
    """The words of each line that the last whole step has written."""
    text = trace.read_text().rpartition("\nend\n")[0].rpartition("step\n")[2]
    return [line.split() for line in text.splitlines()]


def nccl_faults(traces):
    """Each place at which real NCCL would hang or mix up data, given every rank's trace."""
    calls, sizes, messages = defaultdict(dict), {}, defaultdict(lambda: {"Send": [], "Recv": []})
    lines = (line.split() for trace in traces for line in trace.read_text().splitlines())
    for _, group, rank, size, name, count, dtype, detail in (w for w in lines if w[0] == "nccl"):
        sizes[group] = int(size)
        if name in ("Send", "Recv"):
            ends = (rank, detail) if name == "Send" else (detail, rank)
            messages[group, *ends][name].append((count, dtype))
        else:
            calls[group].setdefault(rank, []).append((name, count, dtype, detail))
    faults = [
        f"{source} sends {len(way['Send'])} messages that differ from {target}'s receives"
        for (_, source, target), way in messages.items()
        if way["Send"] != way["Recv"]
    ]
    for group, by_rank in calls.items():
        counts = {rank: len(own) for rank, own in by_rank.items()}
        if len(by_rank) != sizes[group] or len(set(map(tuple, by_rank.values()))) > 1:
            faults.append(f"the collectives of a group of {sizes[group]} differ: {counts}")
    return faults
