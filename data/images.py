"""A folder of images, with a subfolder for each class."""

import logging
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from balanced.utils.errors import one_of, whole_number

from .folders import entries, name_of, some, walk
from .holdout import held_out
from .pixels import scaled
from .settings import check_part, existing

MAX_FILES = 2_000_000
_OPENED_AT_START = 20_000  # opening every file of a huge set would hold up each run for minutes
_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"})
_TRAIN = re.compile(r"(?<![a-z])train(?:ing)?(?![a-z])")
_VAL_NAMES = ("val", "valid", "validation", "dev", "eval", "test", "testing")
_WANTED = "a folder with a subfolder of images for each class"
log = logging.getLogger(__name__)


class Images(Dataset[tuple[Tensor, int]]):
    """Squares of `size` pixels in colour. `classes` holds the subfolders' names, in the order of their labels."""

    def __init__(self, part: str, root: str | None = None, size: int = 224, augment: bool = False) -> None:
        pictures = _pictures()
        check_part(part)
        whole_number("data.size", size, 1)
        one_of("data.augment", augment, (True, False))
        self.size, self.augment = size, augment and part == "train"
        top = existing("data.root", root, _WANTED)
        train, val = _part_folders(top)
        found = _scan(train, report=part == "train")
        self.classes = list(found)
        if len(found) < 2:
            raise ValueError(
                f"{train} has images in one subfolder, not two or more: data.root is {_WANTED}. "
                f"If the classes are one level down, set data.root={train / self.classes[0]}"
            )
        if part == "train":
            log.info("Classes, from label 0: %s", some(self.classes, 20))
            log.info("Validation images: %s", val or "a tenth of each class")
            if train != top and (unused := [p.name for p in entries(top) if p.is_dir() and p not in (train, val)]):
                log.warning("Not used in %s, where %s holds the training images: %s.", top, train.name, some(unused))
        elif val is not None:
            if not _has_folders(val):  # a competition's test images come without labels
                raise ValueError(
                    f"{val} has no subfolder for each class, so its images cannot be scored: "
                    f"set data.root={train} to validate on a tenth of those"
                )
            found = _scan(val, report=True)
            if unknown := [name for name in found if name not in self.classes]:
                raise ValueError(f"{val} has classes that {train} lacks ({some(unknown)}): rename or remove them")
        labels = {name: label for label, name in enumerate(self.classes)}
        self.samples = [(file, labels[name]) for name, files in found.items() for file in files]
        if val is None:
            keys = [f"{label}/{name_of(Path(file))}" for file, label in self.samples]
            chosen = held_out(keys, [label for _, label in self.samples])
            self.samples = [s for s, in_val in zip(self.samples, chosen, strict=True) if in_val == (part == "val")]
        for file, _ in self.samples[:_OPENED_AT_START]:
            pictures.check_header(file)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def targets(self) -> list[int]:
        """Each image's class, which a sampler can read without decoding it."""
        return [label for _, label in self.samples]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file, label = self.samples[index]
        return scaled(_pictures().read_square(file, self.size, self.augment)), label


def _part_folders(root: Path) -> tuple[Path, Path | None]:
    if not root.is_dir():
        raise ValueError(f"data.root={root} is a file: give {_WANTED}, and unpack an archive first")
    folders = {path.name.lower(): path for path in entries(root) if path.is_dir()}
    # Taken for classes, Training and Testing or seg_train and seg_test would train without a complaint.
    for name in sorted(filter(_TRAIN.search, folders), key=len):
        partners = (_TRAIN.sub(word, name) for word in _VAL_NAMES)
        val = next((folders[partner] for partner in partners if partner in folders), None)
        if val is not None or (_TRAIN.fullmatch(name) and _has_folders(folders[name])):
            return folders[name], val
    return root, None  # there may be pictures of trains, beside those of buses


def _has_folders(folder: Path) -> bool:
    return any(path.is_dir() for path in entries(folder))


def _scan(folder: Path, report: bool) -> dict[str, list[str]]:
    """The image files of each class. Strings, since a million paths are slow to send to a worker."""
    found: dict[str, list[str]] = {}
    skipped, count = [], 0
    for entry in entries(folder):
        for path in walk(entry) if entry.is_dir() else [entry]:
            if (count := count + 1) > MAX_FILES:
                raise ValueError(f"{folder} has over {MAX_FILES:,} files, the limit: give data.root a smaller folder")
            if path is not entry and path.suffix.lower() in _SUFFIXES:
                found.setdefault(name_of(entry), []).append(str(path))
            else:
                skipped.append(str(path.relative_to(folder)))
    if skipped and found and report:
        log.warning("Skipped in %s, as not images inside a class's folder: %s.", folder, some(skipped))
    if not found:
        raise ValueError(f"{folder} has no subfolder with {', '.join(sorted(_SUFFIXES))} files: data.root is {_WANTED}")
    return found


def _pictures() -> Any:
    """Imported late, so that a missing extra is one plain message."""
    try:
        return import_module(".pictures", __package__)
    except ImportError:
        raise ValueError('data=images needs Pillow: run pip install ".[vision]" in the clone') from None
