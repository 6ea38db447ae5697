"""The few lengths to which batches of text are padded, so that each can be replayed as a CUDA graph."""

_SHORT, _LEAST_STEP, _STEPS_PER_DOUBLING = (8, 16), 32, 4


def padded_length(longest: int, most: int) -> int:
    """8, 16, a multiple of 32 up to 256, and then less than a quarter more than `longest`. It adds none past `most`."""
    step = max(_LEAST_STEP, 2 ** (longest.bit_length() - 1) // _STEPS_PER_DOUBLING)
    step = next((short for short in _SHORT if longest <= short), step)
    return max(longest, min(-(-longest // step) * step, most))
