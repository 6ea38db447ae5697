"""torchvision's image classifiers."""

import difflib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def classifier(name: str, shape: Sequence[int], classes: int, weights: str | None = None, **settings: Any) -> nn.Module:
    """torchvision's own module, so that model.pt loads into it. `settings` go to its builder."""
    try:
        from torchvision import models
    except (ImportError, RuntimeError) as error:  # the second comes from a build for another torch
        raise ValueError(
            f'model=torchvision needs torchvision ({error}): run pip install ".[vision]" in the clone'
        ) from None
    if name not in (names := models.list_models(models)):
        close = difflib.get_close_matches(str(name), names) or ["resnet18"]
        raise ValueError(f"model.name={name} is not one of torchvision's classifiers: try {', '.join(close)}")
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(f"model=torchvision takes images [1 or 3 channels, height, width], not {list(shape)}")
    model: nn.Module
    if weights is None:
        model = models.get_model(name, num_classes=classes, **settings)
    else:
        if weights not in (known := models.get_model_weights(name).__members__):
            raise ValueError(f"model.weights={weights} is not valid for {name}: use null, {', '.join(known)}")
        try:
            model = models.get_model(name, weights=weights, progress=False, **settings)
        except OSError as error:
            raise ValueError(
                f"model.weights={weights} cannot be fetched ({error}): "
                f"put {known[weights].url} in {torch.hub.get_dir()}/checkpoints, or use model.weights=null"
            ) from None
        _replace_head(model, classes)
    if shape[0] == 1:
        model.register_forward_pre_hook(_grey_as_colour)
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"model.name={name} cannot take images of {list(shape)} ({error}): change data.size, or the model"
        ) from None
    return model.train()


def _replace_head(model: nn.Module, classes: int) -> None:
    path, old = [(path, m) for path, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
    bias = old.bias is not None
    if isinstance(old, nn.Linear):
        model.set_submodule(path, nn.Linear(old.in_features, classes, bias))
    else:  # SqueezeNet
        model.set_submodule(path, nn.Conv2d(old.in_channels, classes, 1, bias=bias))


def _grey_as_colour(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)
