"""torch's private interfaces: all are used in one module, and this build of torch has each of them."""

import ast
import re
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

import balanced
from balanced.utils import torch_internals

ROOT = Path(balanced.__file__).parents[1]
INTERNALS = ROOT / "balanced/utils/torch_internals.py"
ROOTS = {"torch": "torch", "nn": "torch.nn", "dist": "torch.distributed", "Tensor": "torch.Tensor"}
NEEDS_CUDA = "torch._C._cuda_"
# Python's and torch_geometric's.
OTHER_LIBRARIES = {"_exit", "_fields", "_replace", "_asdict", "_current_frames", "_getframe", "_key"}
# What the module reaches through a variable or a formatted string, where its syntax does not give the whole name.
INDIRECT = [
    "torch._C._cuda_isCurrentStreamCapturing",
    "torch._C._cuda_synchronize",
    "torch._dynamo.config.recompile_limit",
    "torch._dynamo.utils.counters",
    "torch._dynamo.eval_frame._stance.stance",
    "torch._dynamo.eval_frame.cached_backends",
    "torch._dynamo.convert_frame.compile_lock",
    "torch.distributed.distributed_c10d._world.default_pg",
    "torch.distributed.distributed_c10d._world.group_count",
    "torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle",
    "torch.jit.ScriptModule._replicate_for_data_parallel",
    *(f"torch.nn.modules.module._global_{way}{pre}_hooks" for way in ("forward", "backward") for pre in ("", "_pre")),
]
# What torch sets as it runs, and the names of stack frames: the module of torch that must spell each out.
IN_SOURCE = {
    "_opt_called": "torch.optim.lr_scheduler",
    "_wrapped_by_lr_sched": "torch.optim.lr_scheduler",
    "_get_fsdp_state": "torch.distributed.fsdp._fully_shard._fully_shard",
    "_pre_backward": "torch.distributed.fsdp._fully_shard._fsdp_state",
    "_training_state": "torch.distributed.fsdp._fully_shard._fsdp_state",
    "_sequence_nr": "torch.autograd.graph",
    "_call_impl": "torch.nn.modules.module",
    "_compiled_call_impl": "torch.nn.modules.module",
    "_former_parameters": "torch.nn.parallel.replicate",
    "_is_replica": "torch.nn.modules.module",
    "compile_inner": "torch._dynamo.convert_frame",
    "compile_fx_inner": "torch._inductor.compile_fx",
    "_compile_fx_inner": "torch._inductor.compile_fx",
}


def owners():
    """For each private attribute that the module reads from an object, an object of that kind."""
    weight = nn.Parameter(torch.ones(1))
    hooks = " ".join(f"_{way}{pre}_hooks" for way in ("forward", "backward") for pre in ("", "_pre"))
    kinds = {
        f"_parameters _buffers _modules _non_persistent_buffers_set {hooks}": nn.Module(),
        "_flat_weights _flat_weight_refs": nn.GRU(1, 1),
        "_optimizer_step_pre_hooks _optimizer_step_post_hooks": torch.optim.SGD([weight]),
        "_version _backward_hooks _post_accumulate_grad_hooks": weight,
        "_cdata": weight.untyped_storage(),
        "_set_sequence_nr": (weight * 2).grad_fn,
        "_schema": torch.ops.aten.add.Tensor,
    }
    return [(name, owner) for names, owner in kinds.items() for name in names.split()]


def is_private(name):
    return re.fullmatch(r"_[a-zA-Z]\w*", name) is not None and not name.endswith("__")


def has_private_part(path):
    return path.startswith("torch.") and any(map(is_private, path.split(".")))


def paths_in(tree):
    """The dotted names in torch, with a private part, that some code imports, uses or holds as text."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            found = [f"{ROOTS[root]}.{rest}"] if root in ROOTS else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found = [prefix + alias.name for alias in node.names]
        else:
            found = [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
        yield from (path for path in found if re.fullmatch(r"[\w.]+", path) and has_private_part(path))


def attributes_in(tree):
    return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr)}


def strings_in(tree):
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return {text.removeprefix(".") for text in texts}


def defined_in(tree):
    """The names of its functions, and of the attributes and fields that it assigns."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(ast.unparse(node).removeprefix("self.").removeprefix("cls."))
    return names


def exists(path):
    def step(owner, name):
        return getattr(owner, name) if hasattr(owner, name) else import_module(f"{owner.__name__}.{name}")

    try:
        reduce(step, path.split(".")[1:], torch)
    except (AttributeError, ImportError):
        return False
    return True


def lost():
    paths = {*paths_in(ast.parse(INTERNALS.read_text())), *INDIRECT}
    built = {path for path in paths if torch.backends.cuda.is_built() or not path.startswith(NEEDS_CUDA)}
    return sorted(
        [path for path in built if not exists(path)]
        + [f"{type(owner).__name__}.{name}" for name, owner in owners() if not hasattr(owner, name)]
        + [f"{name} in {at}" for name, at in IN_SOURCE.items() if not re.search(rf"\b{name}\b", source_of(at))]
    )


def source_of(module):
    spec = find_spec(module)
    return Path(spec.origin).read_text() if spec else ""


def known_names():
    return {name for name, _ in owners()} | IN_SOURCE.keys() | {part for path in INDIRECT for part in path.split(".")}


def private_uses(tree, ours):
    """`ours` are the names that the project defines. One that torch has too is ours only on `self`, outside a model."""
    of_torch = set(filter(is_private, [*known_names(), *dir(nn.Module())])) | IN_SOURCE.keys()
    bases = [ast.unparse(base) for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases]
    own = defined_in(tree) if any(base.startswith("nn.") for base in bases) else ours
    foreign = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and is_private(node.attr)
        if not (ast.unparse(node.value) == "self" and node.attr in own)
        if node.attr in of_torch or node.attr not in ours | OTHER_LIBRARIES
    }
    return sorted({*paths_in(tree), *foreign, *(strings_in(tree) & of_torch)})


def test_torch_has_every_private_interface():
    missing = lost()
    assert not missing, f"torch {torch.__version__} has lost {', '.join(missing)}: mend {INTERNALS.name}."


@pytest.mark.parametrize(
    ("owner", "name", "named"),
    [
        (torch._C, "_storage_Use_Count", "torch._C._storage_Use_Count"),
        (torch, "_foreach_lerp_", "torch._foreach_lerp_"),
        (torch.nn.modules.module, "_global_backward_hooks", "torch.nn.modules.module._global_backward_hooks"),
    ],
)
def test_a_lost_interface_is_named(monkeypatch, owner, name, named):
    lost()  # it imports parts of torch that need these names
    monkeypatch.delattr(owner, name)
    assert lost() == [named]


def test_every_private_name_in_the_module_is_checked():
    tree = ast.parse(INTERNALS.read_text())
    used = attributes_in(tree) | set(filter(is_private, strings_in(tree)))
    checked = known_names() | {part for path in paths_in(tree) for part in path.split(".")}
    assert used - checked - defined_in(tree) - OTHER_LIBRARIES <= {"_hooks", "_global_"}  # parts of longer names


def test_no_other_module_uses_a_private_interface():
    files = [path for package in ("balanced", "data", "models", "examples") for path in (ROOT / package).rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in files if path != INTERNALS}
    ours = set().union(*map(defined_in, trees.values()))
    found = {str(path.relative_to(ROOT)): uses for path, tree in trees.items() if (uses := private_uses(tree, ours))}
    assert len(trees) > 100 and not found, f"Move these to {INTERNALS.name}: {found}"


@pytest.mark.parametrize(
    "code",
    [
        "torch._C._get_tracing_state()",
        "from torch.utils._pytree import tree_map",
        "from torch.optim.optimizer import _use_grad_for_differentiable",
        "import_module('torch._dynamo')",
        "module._parameters.clear()",
        "class Net(nn.Module):\n    def clear(self): self._modules.clear()",
        "tensor._base",
        "vars(optimizer)['_opt_called'] = True",
        "path.endswith('._buffers')",
        "frame.f_code.co_name == 'compile_inner'",
    ],
)
def test_a_private_use_is_noticed(code):
    assert private_uses(ast.parse(code), ours={"_modules"})


def test_a_wrapper_around_calls_is_outside_the_hooks_and_goes_away():
    layer, seen = nn.Identity(), []
    layer.register_forward_pre_hook(lambda *_: seen.append("hook"))
    before = dict(vars(layer))
    with torch_internals.around_calls(layer, lambda call, x: seen.append("wrapper") or call(x) + 1):
        assert layer(1) == 2
    assert layer(1) == 1 and seen == ["wrapper", "hook", "hook"] and vars(layer) == before
