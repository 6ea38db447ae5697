"""Every private torch interface that the project uses. A test names any that a new torch has lost."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

__all__ = ["TorchDispatchMode"]

# One kernel for a list of tensors of one dtype. All but the last two work in place.
add_all = torch._foreach_add_
copy_all = torch._foreach_copy_
lerp_all = torch._foreach_lerp_
scale_all = torch._foreach_mul_
zero_all = torch._foreach_zero_
products = torch._foreach_mul
norms = torch._foreach_norm

flatten = torch._utils._flatten_dense_tensors  # many tensors as one vector
unflatten = torch._utils._unflatten_dense_tensors  # views of that vector, shaped like the tensors
sparse_values = Tensor._values  # the stored values of a sparse tensor, to be changed in place
as_plain_tensors = torch._C.DisableTorchFunctionSubclass  # inside, torch takes a subclass of Tensor for a plain one
dispatch_modes = _get_current_dispatch_mode_stack

BatchNorm = nn.modules.batchnorm._BatchNorm
REGISTRIES = PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"  # the dicts of a module's own parts
own_parameters, own_buffers, own_modules = attrgetter(PARAMETERS), attrgetter(BUFFERS), attrgetter(MODULES)
HOOK_DICTS = frozenset(name for name in vars(nn.Module()) if "hooks" in name)
RNN_CACHES = "_flat_weights", "_flat_weight_refs"
REPLICA_FLAG = "_is_replica"  # on such a module torch warns that `zero_grad()` has no effect
ASKS_IF_CAPTURING, SYNCHRONIZES = "_cuda_isCurrentStreamCapturing", "_cuda_synchronize"  # functions in C
PRIVATE_PACKAGES, COMPILER = "torch._", "torch._dynamo"
_COMPILER_FRAMES = "compile_inner", "compile_fx_inner", "_compile_fx_inner"
_STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"


def fused_adam(state: list[list[Tensor]], grads: list[Tensor], group: dict[str, Any]) -> None:
    """One step of Adam's fused kernel. `state` has the parameters, their step counts and their two moments."""
    params, steps, means, squares = state
    add_all(steps, 1)
    options = {key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")}
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    kernel(params, grads, means, squares, [], steps, beta1=beta1, beta2=beta2, amsgrad=False, **options)


def mark_stepped(optimizer: Optimizer) -> None:
    """Record a step that bypassed `optimizer.step`, or a scheduler would warn of a wrong call order."""
    vars(optimizer)["_opt_called"] = True


def user_attributes(optimizer: Optimizer) -> list[Any]:
    """The values that an optimizer holds besides its defaults, groups, state and hooks."""
    base = "defaults", "state", "param_groups"
    return [value for name, value in vars(optimizer).items() if name not in base and "_hooks" not in name]


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Whether someone other than a scheduler has assigned to its `step`."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


def has_own_step_hooks(optimizer: Optimizer) -> bool:
    """Whether a step hook is registered on this optimizer."""
    return any(getattr(optimizer, name, None) for name in _STEP_HOOKS)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether its step runs any hook, its own or a global one."""
    return has_own_step_hooks(optimizer) or bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def drop_step_hooks(optimizer: Optimizer) -> None:
    """Detach a shallow copy of an optimizer from the original's step hooks."""
    vars(optimizer).update({name: {} for name in _STEP_HOOKS})


def move_step_hooks(source: Optimizer, target: Optimizer) -> None:
    """Move the step hooks to `target`, which must have none. Their handles keep working."""
    for name in _STEP_HOOKS:
        vars(source)[name], vars(target)[name] = vars(target)[name], vars(source)[name]


def has_gradient_hooks(weight: Tensor) -> bool:
    """Whether backward runs a hook on this weight."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def accumulates_unseen(weight: Tensor) -> bool:
    """Whether this backward pass adds to `weight.grad`, and no hook can edit what it adds."""
    node = torch.autograd.graph.get_gradient_edge(weight).node
    with node.register_prehook(lambda _: None) as handle:  # a node's hooks can be found only through a handle
        if weight._backward_hooks or len(handle.hooks_dict_ref() or ()) > 1:
            return False
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # `autograd.grad` was asked for this weight's gradient
        return False


def gradient_hooks(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The hooks that backward runs on these tensors, each after the position of its tensor."""
    dicts = ((i, d) for i, t in enumerate(tensors) for d in (t._backward_hooks, t._post_accumulate_grad_hooks) if d)
    return tuple((i, hook) for i, hooks in dicts for hook in hooks.values())


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it runs a hook, or another `forward` than its class's."""
    shared = nn.modules.module
    return "forward" in module.__dict__ or any(
        getattr(module, f"_{kind}_hooks") or getattr(shared, f"_global_{kind}_hooks")
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    )


@contextmanager
def around_calls(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """A block in which calling `module` runs `wrapper(call, *args, **kwargs)`. `call` has the hooks and `forward`."""
    compiled = module._compiled_call_impl  # where `nn.Module.compile` puts its own wrapper
    vars(module)["_compiled_call_impl"] = partial(wrapper, compiled or module._call_impl)
    try:
        yield
    finally:
        del vars(module)["_compiled_call_impl"]
        if compiled is not None:
            vars(module)["_compiled_call_impl"] = compiled


def begin_sharded_backward(unit: Any) -> None:
    """Gather the weights of a module under `fully_shard`, as when the gradient of one of its outputs arrives."""
    unit._get_fsdp_state()._pre_backward(None)


def end_sharded_backward(unit: Any) -> None:
    """Have `fully_shard` take a module's next call for a new one, and not for a part of its last backward pass."""
    state = unit._get_fsdp_state()
    state._training_state = type(state._training_state).IDLE


def made_after(node: Any, earlier: Any) -> bool:
    """Whether this thread made an autograd node after the node `earlier`."""
    return bool(node._sequence_nr() > earlier._sequence_nr())


def alone_in_memory(tensor: Tensor | None) -> bool:
    """Whether it is dense, and no other tensor is a view of its storage."""
    if tensor is None or tensor.layout != torch.strided:
        return False
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)  # the storage's Python object is one


def without_storage(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of the subclass `kind` that holds no values. Its `__torch_dispatch__` must supply them."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device, storage_size=0)


def swap_tensors(a: Tensor, b: Tensor) -> None:
    """Exchange two tensors under their Python objects. `torch.utils.swap_tensors` refuses any that autograd holds."""
    torch._C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__


def set_function_mode(mode: torch.overrides.TorchFunctionMode, active: bool) -> None:
    """Put `mode` below this thread's function modes, or take it out, so that their `with` blocks may end meanwhile."""
    others = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    modes = [each for each in reversed(others) if each is not mode]
    if active:  # the mode of `torch.set_default_device`, which has this attribute, insists on the bottom
        modes.insert(sum(hasattr(each, "old_device") for each in modes), mode)
    for each in modes:
        torch._C._push_on_torch_function_stack(each)


def in_transform() -> bool:
    """Whether this thread is in the `forward` of an `autograd.Function`, in forward-mode AD or under `torch.func`."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def versions(tensors: list[Tensor]) -> list[int]:
    """Counters that in-place changes raise."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # a tensor that was made in inference mode has none
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def saved_buffer_names(module: nn.Module) -> list[str]:
    """The module's own buffers that `state_dict` holds."""
    transient = getattr(module, "_non_persistent_buffers_set", ())
    return [name for name, buffer in module._buffers.items() if buffer is not None and name not in transient]


def expose_parameters(replica: nn.Module) -> None:
    """Give a replica of `nn.DataParallel` its `parameters()` back, from which models read their dtype and device."""
    for module in replica.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module._parameters.update(vars(module).get("_former_parameters", {}))


def script_shell(module: nn.Module) -> nn.Module:
    """A copy of a TorchScript module whose parameters, buffers and children can be assigned."""
    shell: nn.Module = module._replicate_for_data_parallel()
    return shell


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
    """Free cuBLAS's workspaces. Call it only while no CUDA graph exists: one would still write to them."""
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


def set_stream(stream: torch.cuda.Stream) -> None:
    """`switch_stream` with no way back, for a caller that is inside one."""
    torch._C._cuda_setStream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def side_streams() -> list[torch.cuda.Stream]:
    """This thread's current stream on each GPU where that is not the default one."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return [torch.cuda.current_stream(gpu) for gpu in gpus if torch._C._cuda_getCurrentStream(gpu)[0]]


def is_current(stream: torch.cuda.Stream) -> bool:
    """Whether it is its GPU's current stream. It is far quicker than comparing with `torch.cuda.current_stream`."""
    return bool(torch._C._cuda_getCurrentStream(stream.device_index)[0] == stream.stream_id)


def cuda_lost_in_fork() -> bool:
    """Whether this process was forked after CUDA had started, and so cannot use it."""
    return bool(torch.cuda._is_in_bad_fork())


def all_threads() -> Any:
    """A profiler option that records every thread, and so the replicas' too."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


def load_compiler() -> None:
    """Import `torch.compile`'s machinery, which takes seconds."""
    import_module(COMPILER)


def compiler_loaded() -> bool:
    """Whether `torch.compile`'s machinery has been imported."""
    return COMPILER in sys.modules


def any_thread_compiling() -> bool:
    """Whether any thread is inside `torch.compile`'s compiler."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_name in _COMPILER_FRAMES for frame in frames)


def allow_recompiles(count: int) -> None:
    """Raise the compiler's limit of recompilations. Later versions of torch keep it for each thread."""
    config = sys.modules[COMPILER].config
    config.recompile_limit = max(config.recompile_limit, count)


def graphs_compiled() -> int:
    """The number of graphs that `torch.compile` has made in this process."""
    return sys.modules[COMPILER].utils.counters["stats"]["unique_graphs"] if compiler_loaded() else 0


def compiler_suspended() -> bool:
    """Whether this process has functions from `torch.compile`, and runs them eagerly for now."""
    if not compiler_loaded():
        return False
    frames = sys.modules[COMPILER].eval_frame
    return frames._stance.stance == "force_eager" and any(map(callable, frames.cached_backends.values()))


class AnyDeviceDDP(nn.parallel.DistributedDataParallel):
    """DDP without torch's refusal of SyncBatchNorm on the CPU, for a caller that takes those layers over."""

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
    """Whether autograd's backward pass is running in this thread."""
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
    """Set an autograd node's sequence number. Of the nodes that are ready, autograd runs the highest first."""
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
