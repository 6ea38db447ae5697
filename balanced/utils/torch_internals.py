"""Every private torch interface that the project uses, each behind one small function."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

__all__ = ["BatchNorm", "TorchDispatchMode"]

BatchNorm = nn.modules.batchnorm._BatchNorm
_STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def add_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_add_(targets, sources)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def lerp_all(targets: list[Tensor], ends: list[Tensor], weights: list[float]) -> None:
    torch._foreach_lerp_(targets, ends, weights)


def increment_all(targets: list[Tensor]) -> None:
    torch._foreach_add_(targets, 1)


def scale_all(targets: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(targets, factor)


def zero_all(targets: list[Tensor]) -> None:
    torch._foreach_zero_(targets)


def norms(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors))


def fused_adam(
    params: list[Tensor],
    grads: list[Tensor],
    steps: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    group: dict[str, Any],
) -> None:
    increment_all(steps)
    options = {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")}
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    kernel(params, grads, means, squares, [], steps, beta1=beta1, beta2=beta2, amsgrad=False, **options)


def has_own_step_hooks(optimizer: Optimizer) -> bool:
    return any(getattr(optimizer, name, None) for name in _STEP_HOOKS)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return has_own_step_hooks(optimizer) or bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def drop_step_hooks(optimizer: Optimizer) -> None:
    vars(optimizer).update({name: {} for name in _STEP_HOOKS})


def move_step_hooks(source: Optimizer, target: Optimizer) -> None:
    """Their handles keep working. `target` must have none."""
    for name in _STEP_HOOKS:
        vars(source)[name], vars(target)[name] = vars(target)[name], vars(source)[name]


def flatten(tensors: list[Tensor]) -> Tensor:
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, like))


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it runs a hook, or another `forward` than its class's."""
    shared = nn.modules.module
    return "forward" in module.__dict__ or any(
        getattr(module, f"_{kind}_hooks") or getattr(shared, f"_global_{kind}_hooks")
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    )


def alone_in_memory(tensor: Tensor | None) -> bool:
    """Whether it is dense, and no other tensor is a view of its storage."""
    if tensor is None or tensor.layout != torch.strided:
        return False
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)  # the storage's Python object is one


def versions(tensors: list[Tensor]) -> list[int]:
    """Counters that in-place changes raise."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor, to be changed in place."""
    return tensor._values()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def saved_buffer_names(module: nn.Module) -> list[str]:
    """The module's own buffers that `state_dict` holds."""
    transient = getattr(module, "_non_persistent_buffers_set", ())
    return [name for name, buffer in module._buffers.items() if buffer is not None and name not in transient]


def script_shell(module: nn.Module) -> nn.Module:
    """A copy of a TorchScript module whose parameters, buffers and children can be assigned."""
    shell: nn.Module = module._replicate_for_data_parallel()
    return shell


def dispatch_modes() -> list[TorchDispatchMode]:
    return _get_current_dispatch_mode_stack()


@contextmanager
def dispatching(modes: Sequence[TorchDispatchMode]) -> Iterator[None]:
    """Run under `modes` in this thread. Their own `__enter__` sets process-wide flags, which races."""
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)


def clear_blas_workspaces() -> None:
    """Only while no CUDA graph exists: one would still write to them."""
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()


_spoilt: list[object] = []


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> Iterator[None]:
    """Capture the current stream. A host wait raises before it reaches CUDA, where it would spoil the capture.

    It raises in every thread of the process, so no other replica may run meanwhile.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        graph.capture_begin(pool.id, capture_error_mode="thread_local")  # a loader's thread may pin memory meanwhile
        try:
            yield
        finally:
            try:
                graph.capture_end()
            except RuntimeError:  # torch leaves its allocators capturing, and would abort on freeing these
                _spoilt.append((graph, pool))
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(device.index, pool.id)
                raise
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def switch_stream(stream: torch.cuda.Stream) -> Callable[[], None]:
    """Make `stream` and its GPU current, and return how to go back. It is far quicker than `torch.cuda.stream`."""
    index = stream.device_index
    gpu, before = torch._C._cuda_getDevice(), torch._C._cuda_getCurrentStream(index)
    torch._C._cuda_setStream(stream_id=stream.stream_id, device_index=index, device_type=stream.device_type)

    def back() -> None:
        torch._C._cuda_setStream(stream_id=before[0], device_index=index, device_type=before[2])
        if gpu != index:
            torch.cuda._maybe_exchange_device(gpu)  # `set_device` would create a context on a GPU that is not in use

    return back


def side_streams() -> list[torch.cuda.Stream]:
    """This thread's current stream on each GPU where that is not the default one."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return [torch.cuda.current_stream(gpu) for gpu in gpus if torch._C._cuda_getCurrentStream(gpu)[0]]


def is_current(stream: torch.cuda.Stream) -> bool:
    """It is far quicker than comparing with `torch.cuda.current_stream`."""
    return bool(torch._C._cuda_getCurrentStream(stream.device_index)[0] == stream.stream_id)


def cuda_lost_in_fork() -> bool:
    return bool(torch.cuda._is_in_bad_fork())


def all_threads() -> Any:
    """For the profiler, which would otherwise miss the replicas' threads."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


def load_compiler() -> None:
    import_module("torch._dynamo")


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def allow_recompiles(count: int) -> None:
    """Later versions of torch keep this setting for each thread."""
    config = sys.modules["torch._dynamo"].config
    config.recompile_limit = max(config.recompile_limit, count)


def graphs_compiled() -> int:
    """By `torch.compile`, in this process."""
    return sys.modules["torch._dynamo"].utils.counters["stats"]["unique_graphs"] if compiler_loaded() else 0


def compiler_suspended() -> bool:
    """Whether this process has functions from `torch.compile`, and runs them eagerly for now."""
    if not compiler_loaded():
        return False
    frames = sys.modules["torch._dynamo"].eval_frame
    return frames._stance.stance == "force_eager" and any(map(callable, frames.cached_backends.values()))


class AnyDeviceDDP(nn.parallel.DistributedDataParallel):
    """Without torch's refusal of SyncBatchNorm on the CPU, for a caller that takes those layers over."""

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        pass


class _GuardedLock:
    """A lock that is taken inside another context."""

    def __init__(self, lock: Any, guard: Callable[[], AbstractContextManager[Any]]) -> None:
        self._lock, self._guard, self._held = lock, guard, list[ExitStack]()

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._guard())
            stack.enter_context(self._lock)
            self._held.append(stack.pop_all())

    def __exit__(self, *_: Any) -> None:
        self._held.pop().close()


def around_compilations(guard: Callable[[], AbstractContextManager[Any]]) -> None:
    """From now on, a thread enters `guard` before it compiles. Dynamo's callbacks come too late: it holds its lock."""
    frames: Any = sys.modules.get("torch._dynamo.convert_frame")
    if frames and not isinstance(frames.compile_lock, _GuardedLock):
        frames.compile_lock = _GuardedLock(frames.compile_lock, guard)


_fork_rng = torch.random.fork_rng


def around_rng_forks(guard: Callable[[], AbstractContextManager[Any]]) -> None:
    """From now on, a thread enters `guard` before activation checkpointing rewinds the generators to recompute."""
    if torch.random.fork_rng is _fork_rng:

        @contextmanager
        def fork_rng(*args: Any, **kwargs: Any) -> Iterator[None]:
            with guard(), _fork_rng(*args, **kwargs):
                yield

        torch.random.fork_rng = fork_rng


@contextmanager
def lone_process_group() -> Iterator[None]:
    """Make this rank the whole default group, so that a model's own collectives wait for nobody."""
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    world = dist.distributed_c10d._world
    everyone, count = world.default_pg, world.group_count
    lone = world.default_pg = dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    try:
        yield
    finally:
        world.default_pg = everyone
        dist.destroy_process_group(lone)
        world.group_count = count  # later groups are named by it, and all ranks must agree


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def allocator_trace(events: dict[int, list[dict[str, Any]]]) -> Iterator[None]:
    """Fill `events` with what the CUDA allocator does meanwhile, by GPU index."""
    torch.cuda.memory._record_memory_history(context=None, max_entries=10_000_000, clear_history=True)
    try:
        yield
    finally:
        events.update(enumerate(torch.cuda.memory._snapshot()["device_traces"]))
        torch.cuda.memory._record_memory_history(None)


def times_one(tensors: list[Tensor]) -> list[Tensor]:
    """Clones from a single op, for a dtype that has arithmetic."""
    return list(torch._foreach_mul(tensors, 1))


def saves_through_hooks() -> bool:
    """Whether this thread is inside `saved_tensors_hooks`, as it is under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


@contextmanager
def past_selective_checkpointing() -> Iterator[None]:
    """Hide ops from its dispatch modes, which expect a recomputation to run the very ops that they saw."""
    modes = dispatch_modes()
    for _ in modes:
        torch._C._pop_torch_dispatch_stack(None)
    try:
        with dispatching([mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"]):
            yield
    finally:
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)


def set_priority(node: Any, priority: int) -> None:
    """Of the nodes that are ready, autograd runs the highest first. By default a thread numbers those it makes."""
    node._set_sequence_nr(priority)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a dispatch mode was given for an ATen op, by the names in its schema."""
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen op changes. BatchNorm's schemas do not admit to the running statistics."""
    arguments = op._schema.arguments
    names = [a.name for a in arguments if a.name.startswith("running_") or (a.alias_info and a.alias_info.is_write)]
    values = map(named_arguments(op, args, kwargs).get, names)
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def as_plain_tensors() -> AbstractContextManager[None]:
    """Inside, torch takes a subclass of Tensor for a plain one."""
    return torch._C.DisableTorchFunctionSubclass()
