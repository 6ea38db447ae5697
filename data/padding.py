"""The few lengths to which batches of text are padded, so that each can be replayed as a CUDA graph."""

_LEAST_STEP, _STEPS_PER_DOUBLING = 32, 4


def padded_length(longest: int, most: int) -> int:
    """A multiple of 32 up to 256, and from there on less than a quarter more than `longest`. Never above `most`."""
    step = max(_LEAST_STEP, 2 ** (longest.bit_length() - 1) // _STEPS_PER_DOUBLING)
    return max(longest, min(-(-longest // step) * step, most))
