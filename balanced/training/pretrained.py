"""pretrained/: a model and its tokenizer, as `from_pretrained` loads them."""

import logging
import shutil
from pathlib import Path
from typing import Any

from balanced.training.build import Parts
from balanced.training.numeric_tasks import Multilabel, Regression
from balanced.utils.run_folder import MODEL

PRETRAINED = "pretrained"
_PROBLEM_TYPES = {Regression: "regression", Multilabel: "multi_label_classification"}
log = logging.getLogger("balanced")


def _saves(value: Any) -> bool:
    return callable(getattr(value, "save_pretrained", None))


def save_pretrained(parts: Parts, folder: Path) -> None:
    """Write the folder, whole or not at all, if the model has `save_pretrained`. A failure only warns."""
    if not _saves(parts.model):
        return
    target, partial, replaced = (folder / name.format(PRETRAINED) for name in ("{}", ".{}.partial", ".{}.replaced"))
    try:
        shutil.rmtree(partial, ignore_errors=True)  # of a run that was killed here
        partial.mkdir()
        contents = _write(parts, partial)
        if target.exists():  # no system renames a folder onto one that holds files
            shutil.rmtree(replaced, ignore_errors=True)
            target.rename(replaced)
        partial.rename(target)
    except Exception as error:  # the method is another library's, and the run's own files are complete
        log.debug("save_pretrained failed", exc_info=True)
        log.warning(
            "%s could not be written (%s: %s)%s. The final weights are in %s.",
            *(target, type(error).__name__, error, ", and still holds an earlier step's" * target.exists(), MODEL),
        )
        shutil.rmtree(partial, ignore_errors=True)
        return
    shutil.rmtree(replaced, ignore_errors=True)
    log.info("%s holds %s, for from_pretrained.", target, contents)


def _write(parts: Parts, folder: Path) -> str:
    """Returns what was written, in words."""
    model: Any = parts.model
    _name_outputs(model, getattr(parts.train.dataset, "classes", None), parts.task)
    model.save_pretrained(str(folder))
    is_adapter = (folder / "adapter_config.json").exists()
    if is_adapter and (changed := parts.frozen.changed(model.state_dict())):
        log.warning(
            "%s/ holds the adapter alone, so it is not the trained model: the run also changed %d tensors of the base "
            "model, such as %s. After from_pretrained, load %s into the peft model with strict=False.",
            *(PRETRAINED, len(changed), changed[0], MODEL),
        )
    what = "the adapter" if is_adapter else "the model"
    holders = parts.train.dataset, parts.train.collate, model, parts.task
    if (tokenizer := next(filter(_saves, (getattr(each, "tokenizer", None) for each in holders)), None)) is None:
        return what
    tokenizer.save_pretrained(str(folder))
    return f"{what} and its tokenizer"


def _name_outputs(model: Any, classes: Any, task: Any) -> None:
    """A pipeline reads a classifier's labels from its configuration, and whether to apply a softmax."""
    config = getattr(model, "config", None)
    if not type(model).__name__.endswith("Classification") or config is None or not hasattr(config, "id2label"):
        return
    if isinstance(classes, list | tuple) and len(classes) == len(config.id2label):
        config.id2label = dict(enumerate(map(str, classes)))
        config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = _PROBLEM_TYPES.get(type(task), config.problem_type)
