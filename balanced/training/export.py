"""The files that a finished run leaves for use elsewhere."""

from pathlib import Path

from balanced.training.build import Parts
from balanced.training.checkpoint import files as checkpoints
from balanced.training.pretrained import save_pretrained
from balanced.utils.run_folder import MODEL
from balanced.utils.tensors import to_cpu


def export(parts: Parts, folder: Path) -> None:
    """Write model.pt, the state dict, less what is frozen if the model is `adapter_only`; and pretrained/."""
    state = to_cpu(parts.model.state_dict())
    checkpoints.save(
        folder / MODEL, parts.frozen.leave_out(state)[0] if getattr(parts.model, "adapter_only", False) else state
    )
    save_pretrained(parts, folder)
