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
_LOW_HALF = 2**32 - 1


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
                length = min(max(_FIRST_WINDOW, start), max(_BLOCK, self._size // _WINDOWS))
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
        """The values that these swaps settle."""
        positions = _positions_before(self._partners(start, stop), start)
        bits = np.zeros(self._size // 8 + 1, np.uint8)  # one for each position: whether it is being followed
        _flip(bits, positions)
        followed = _sorted_pairs(positions, np.arange(len(positions), dtype=np.uint32))  # each with its row
        for low in reversed(range(0, start, _BLOCK)):
            partners = self._partners(low, min(low + _BLOCK, start))
            swaps = np.flatnonzero((bits.take(partners >> 3) >> (partners.astype(np.uint8) & 7) & 1).view(np.bool_))
            hits = _sorted_pairs(partners[swaps], swaps)
            hits = hits[np.diff(hits >> 32, append=-1) != 0]  # the last swap with each position
            moved = np.searchsorted(followed, hits >> 32 << 32)
            earlier = _origins(partners, low)[hits & _LOW_HALF] + low
            _flip(bits, np.concatenate([hits >> 32, earlier]))
            # All others lie beyond this block, so the whole stays sorted.
            followed = np.concatenate([_sorted_pairs(earlier, followed[moved] & _LOW_HALF), np.delete(followed, moved)])
        positions[followed.astype(np.uint32)] = followed >> 32
        return positions


def _origins(partners: NDArray[np.uint32], start: int) -> NDArray[np.uint32]:
    """For consecutive swaps: where the value that each sends to its partner was before all of them, less `start`."""
    origins, swaps = np.arange(len(partners), dtype=np.uint32), np.flatnonzero(partners < start + len(partners))
    swaps = swaps[partners[swaps] != swaps + start]
    origins[written := partners[swaps] - start] = swaps  # of several, the last counts
    while len(written := written[origins[origins[written]] != origins[written]]):
        origins[written] = origins[origins[written]]
    return origins


def _positions_before(partners: NDArray[np.uint32], start: int) -> NDArray[np.uint32]:
    """For consecutive swaps: where the value that each settles was before all of them. It overwrites `partners`."""
    origins, pairs = _origins(partners, start), _sorted_pairs(partners, np.arange(len(partners), dtype=np.uint32))
    again = np.flatnonzero(np.diff((pairs >> 32).astype(np.uint32)) == 0)  # the next swap takes what this one left
    partners[pairs[again + 1] & _LOW_HALF] = origins[pairs[again] & _LOW_HALF] + start
    return partners


def _sorted_pairs(high: Indices, low: Indices) -> NDArray[np.int64]:
    """Pairs of numbers, each in the two halves of an int64."""
    pairs = high.astype(np.int64)
    pairs <<= 32
    pairs |= low
    pairs.sort()
    return pairs


def _flip(bits: NDArray[np.uint8], numbers: Indices) -> None:
    np.bitwise_xor.at(bits, numbers >> 3, np.uint8(1) << (numbers.astype(np.uint8) & 7))
