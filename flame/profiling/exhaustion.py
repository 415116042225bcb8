"""Telling an out-of-memory error from the others, without importing torch."""

# torch has an error class for a GPU's memory. On a CPU it raises a plain RuntimeError.
_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_named = isinstance(error, RuntimeError) and any(text in str(error) for text in _PHRASES)
    return is_named or isinstance(error, MemoryError) or is_out_of_memory(error.__cause__)
