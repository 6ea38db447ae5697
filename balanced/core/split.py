"""Share arithmetic: how many rows of a batch each device takes, and in which micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate as running_total
from itertools import pairwise

from balanced.utils.errors import SettingError, whole_number


def even(total: int, parts: int) -> list[int]:
    """Equal parts, the earlier ones taking the remainder."""
    size, extra = divmod(total, parts)
    return [size + (i < extra) for i in range(parts)]


def capped(total: int, parts: int, cap: int | None) -> list[int]:
    """Equal parts, except that the first takes at most `cap`."""
    if cap is None or parts == 1:
        return even(total, parts)
    first = min(cap, -(-total // parts))
    return [first, *even(total - first, parts - 1)]


def proportional(total: int, weights: Sequence[int]) -> list[int]:
    """Parts in proportion to `weights`, by largest remainder: none passes its quota rounded up."""
    whole = sum(weights)
    parts = [total * w // whole for w in weights]
    by_remainder = sorted(range(len(parts)), key=lambda i: -(total * weights[i] % whole))
    for i in by_remainder[: total - sum(parts)]:
        parts[i] += 1
    return parts


def chunked(total: int, parts: int) -> list[int]:
    """The sizes of `torch.chunk`, which is how `nn.DataParallel` cuts a batch."""
    size = -(-total // parts)
    return [max(0, min(size, total - i * size)) for i in range(parts)]


def spans(sizes: Sequence[int], start: int = 0) -> list[slice]:
    """Consecutive slices of these sizes."""
    return [slice(*ends) for ends in pairwise(running_total(sizes, initial=start))]


@dataclass(frozen=True)
class Splitter:
    """The rule that divides any batch, full or short, among the devices."""

    devices: int
    gpu0_bsz: int | None = None
    split: tuple[int, ...] | None = None
    accumulate: int = 1
    # The batch size for which `accumulate` was raised to fit memory. Checkpoints hold the repr.
    fitted: int = field(default=0, repr=False, compare=False)

    def for_batch(self, size: int) -> "Splitter":
        """A short batch gets fewer micro-batches if they fit, rather than one of a single row for BatchNorm."""
        if size >= min(self.fitted, 2 * self.accumulate):
            return self
        fewer = replace(self, accumulate=max(size // 2, 1), fitted=0)
        return fewer if all(map(int.__le__, fewer._most_rows(size), self._most_rows(self.fitted))) else self

    def _most_rows(self, size: int) -> list[int]:
        return [max(column) for column in zip(*self.micro_batches(size), strict=True)]

    def shares(self, size: int) -> list[int]:
        """The rows of each device in a batch of `size`."""
        if self.split is None:
            return capped(size, self.devices, self.gpu0_bsz)
        if size > sum(self.split):
            raise SettingError(
                f"split={list(self.split)} sums to {sum(self.split)}, but this batch has {size} samples: "
                "give a split that sums to the batch size, or use gpu0_bsz."
            )
        return proportional(size, self.split)

    def micro_batches(self, size: int) -> list[list[int]]:
        """Rows per device in each micro-batch that has any."""
        # Remainders go round in turn, so the micro-batches are those that one device would run.
        micros = [[0] * self.devices for _ in range(self.accumulate)]
        turn = 0
        for device, share in enumerate(self.shares(size)):
            for offset, rows in enumerate(even(share, self.accumulate)):
                micros[(turn + offset) % self.accumulate][device] = rows
            turn += share
        return [micro for micro in micros if any(micro)]

    def rows(self, size: int) -> list[list[slice]]:
        """`micro_batches` as positions in the batch."""
        micros = self.micro_batches(size)
        return [spans(micro, span.start) for micro, span in zip(micros, spans([sum(m) for m in micros]), strict=True)]


class Chunker(Splitter):
    """`nn.DataParallel`'s rule: each micro-batch is cut by `torch.chunk`."""

    def shares(self, size: int) -> list[int]:
        return [sum(column) for column in zip(*self.micro_batches(size), strict=True)]

    def micro_batches(self, size: int) -> list[list[int]]:
        return [chunked(rows, self.devices) for rows in even(size, self.accumulate) if rows]


def make_splitter(
    devices: int, gpu0_bsz: object = None, split: object = None, accumulate: object = 1, prefix: str = ""
) -> Splitter:
    """A `Splitter` from a user's values. `prefix` is how the user spells the settings."""
    cap = None if gpu0_bsz is None else whole_number(f"{prefix}gpu0_bsz", gpu0_bsz, 0, ", or null for an even split")
    micro = whole_number("accumulate", accumulate, 1)
    if split is None:
        return Splitter(devices, cap, None, micro)
    if cap is not None:
        raise SettingError(f"{prefix}gpu0_bsz={cap} and {prefix}split={split} both set the shares: give only one.")
    if isinstance(split, str) or not isinstance(split, Sequence):
        raise SettingError(
            f"{prefix}split={split!r} is not valid: use a list with a share per device, such as [2,3,3]."
        )
    shares = tuple(whole_number(f"{prefix}split[{i}]", share, 0) for i, share in enumerate(split))
    if len(shares) != devices:
        raise SettingError(
            f"{prefix}split={list(shares)} has {len(shares)} shares for {devices} devices: "
            f"give one share per device, or set {prefix}devices={len(shares)}."
        )
    if not any(shares):
        raise SettingError(f"{prefix}split={list(shares)} gives no device a sample: make it sum to the batch size.")
    return Splitter(devices, None, shares, micro)
