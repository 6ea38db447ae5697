"""Parts of `torch.randperm`'s result, without the memory and the time for all of it.

torch shuffles forwards: swap i exchanges position i with a random position from i on, and settles position i. So the
value that it settles is found by following that position back through the earlier swaps.
"""

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.integer]
_SMALL = 2**21  # torch's whole permutation is as quick
_LARGE = (2**32 - 1) // 20  # from this size on torch shuffles inside out, which settles nothing before the end
_BLOCK = 2**20  # swaps that are drawn at a time
_FIRST_WINDOW, _WINDOWS = 2**14, 32
_FILTER = 2**20


class Permutation:
    """`torch.randperm(size)` of a generator seeded with `seed`."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._start, self._window = 0, np.empty(0, np.uint32)
        # NumPy's legacy generator is torch's Mersenne Twister, which takes 32 bits of a seed.
        self._twister = np.random.RandomState(seed % 2**32) if _SMALL < size < _LARGE else None
        self._states = [self._twister.get_state()] if self._twister else []  # at the start of each block

    def part(self, start: int, stop: int, ahead: bool = True) -> list[int]:
        """The values from `start` to before `stop`. With `ahead`, those that follow are worked out too, and kept."""
        stop = min(stop, self._size)
        if not self._start <= start < stop <= self._start + len(self._window):
            if self._twister is None:
                dtype = torch.int32 if self._size < 2**31 else torch.int64
                generator = torch.Generator().manual_seed(self._seed)
                self._window = torch.randperm(self._size, generator=generator, dtype=dtype).numpy()
            elif not ahead:
                return list(self._traced(start, stop).tolist())
            else:  # each window takes a pass over all earlier swaps, so they grow
                length = min(max(_FIRST_WINDOW, 3 * len(self._window)), max(_BLOCK, self._size // _WINDOWS))
                self._start, self._window = start, self._traced(start, min(max(stop, start + length), self._size))
        return list(self._window[start - self._start : stop - self._start].tolist())

    def _partners(self, start: int, stop: int) -> NDArray[np.uint32]:
        """The position that each of these swaps exchanges with its own."""
        twister, (block, offset) = self._twister, divmod(start, _BLOCK)
        assert twister is not None
        while len(self._states) <= block:
            twister.set_state(self._states[-1])
            twister.randint(2**32, size=_BLOCK, dtype=np.uint32)
            self._states.append(twister.get_state())
        twister.set_state(self._states[block])
        draws = twister.randint(2**32, size=offset + stop - start, dtype=np.uint32)[offset:]
        draws %= np.arange(self._size - start, self._size - stop, -1, dtype=np.uint32)
        draws += np.arange(start, stop, dtype=np.uint32)
        return draws

    def _traced(self, start: int, stop: int) -> NDArray[np.uint32]:
        positions = self._partners(start, stop)
        followed = np.zeros(self._size // 8 + 1, np.uint8)  # a bit for each position
        _set_bits(followed, positions)
        for low in reversed(range(0, stop, _BLOCK)):
            high = min(low + _BLOCK, stop)
            partners = self._partners(low, high)
            swaps = np.flatnonzero(_bits(followed, partners) | (partners < high))
            # By partner and then by number, after a key that matches nothing.
            keys = np.sort(np.append(partners[swaps].astype(np.int64) << 32 | swaps + low, -1))
            moving = _perhaps_among(positions, partners[swaps])
            before = moving + start
            while len(moving):
                at = positions[moving].astype(np.int64)
                latest = keys[np.searchsorted(keys, at << 32 | before) - 1]
                moved = latest >> 32 == at
                moving, before = moving[moved], latest[moved] & 0xFFFFFFFF
                positions[moving] = before
                _set_bits(followed, before)
        return positions


def _set_bits(bits: NDArray[np.uint8], numbers: Indices) -> None:
    np.bitwise_or.at(bits, numbers >> 3, np.uint8(1) << (numbers.astype(np.uint8) & 7))


def _bits(bits: NDArray[np.uint8], numbers: Indices) -> NDArray[np.bool_]:
    return (bits.take(numbers >> 3) >> (numbers.astype(np.uint8) & 7) & 1).view(np.bool_)


def _perhaps_among(values: Indices, members: Indices) -> NDArray[np.intp]:
    """The indices of all `values` that are `members`, and of a few others."""
    table = np.zeros(_FILTER, np.bool_)
    table[members % _FILTER] = True
    return np.flatnonzero(table[values & (_FILTER - 1)])
