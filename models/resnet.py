"""A residual network with BatchNorm, in the layout of ResNet-18."""

from collections.abc import Sequence

from torch import Tensor, nn


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """A basic block. It halves the resolution where it changes the width."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.main = nn.Sequential(_conv(inputs, outputs, 3, stride), nn.ReLU(), _conv(outputs, outputs, 3, 1))
        self.skip = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.main(x) + self.skip(x)
        return total.relu()


class ResNet(nn.Sequential):
    """An image classifier with two blocks in each stage, and a 3 by 3 stem for small images."""

    graph_safe = True

    def __init__(self, shape: Sequence[int], classes: int, width: int = 64, stages: int = 4):
        widths = [width * 2**stage for stage in range(stages) for _ in range(2)]
        super().__init__(
            _conv(shape[0], width, 3, 1),
            nn.ReLU(),
            *(Residual(inputs, outputs) for inputs, outputs in zip([width, *widths], widths, strict=False)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(widths[-1], classes),
        )
