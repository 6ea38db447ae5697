"""Images held in memory as bytes, and turned into a batch in one step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

Sample = tuple[Tensor, Tensor]

# ImageNet's, which torchvision's pretrained weights expect.
_MEAN, _SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def scaled(pixels: Tensor) -> Tensor:
    """Bytes [..., channels, height, width] as a model's input: grey from 0 to 1, colour standardised."""
    values = pixels / 255
    return values.sub_(_MEAN).div_(_SPREAD) if pixels.size(-3) == 3 else values


class _Stacked(Sequence[Any]):
    """A finished batch that still reads as a list of samples, which a user's collate function expects."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Stacked(self.images[index], self.labels[index])
        return self.images[index], self.labels[index]


class Pixels(Dataset[Sample]):
    """A dataset of byte images [samples, channels, height, width] and their labels."""

    def __init__(
        self, images: Tensor, labels: Tensor, classes: int, augment: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.images, self.labels, self.classes, self.augment = images, labels.long(), classes, augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        sample: Sample = self.__getitems__([index])[0]
        return sample

    def __getitems__(self, indices: list[int]) -> Sequence[Any]:
        rows = torch.tensor(indices)
        images = self.images.index_select(0, rows)
        return _Stacked(scaled(self.augment(images) if self.augment else images), self.labels[rows])

    @staticmethod
    def collate(samples: Sequence[Any]) -> Any:
        """The batch [images, labels], with no copy if `__getitems__` made the samples."""
        return [samples.images, samples.labels] if isinstance(samples, _Stacked) else default_collate(list(samples))
