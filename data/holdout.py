"""Choosing validation samples where the user has set none apart."""

import zlib
from collections import defaultdict
from collections.abc import Sequence


def held_out(keys: Sequence[str], labels: Sequence[int]) -> list[bool]:
    """Which samples are for validation: a tenth of each class, rounded up, but never a class's only one.

    Samples with the same key stay together, so that a repeated text is not validated on after being trained on.
    """
    by_class = defaultdict(list)
    for key, label in dict(zip(keys, labels, strict=True)).items():
        by_class[label].append(key)
    chosen: set[str] = set()
    for members in by_class.values():
        if len(members) > 1:
            chosen.update(sorted(members, key=_shuffled)[::10])
    return [key in chosen for key in keys]


def _shuffled(key: str) -> tuple[int, str]:
    return zlib.crc32(key.encode(errors="surrogatepass")), key
