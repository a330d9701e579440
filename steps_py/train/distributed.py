"""Data-parallel training under torchrun. Without a process group, the world size is 1.

Every rank draws the same batches, and trains on its shard of each. Gradients are summed, so the
result is that of one process.
"""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket

from steps_py.core.errors import SenoneError
from steps_py.kernels.device import find_gpu_incompatibility
from steps_py.kernels.linear import backpropagate_gradients
from steps_py.records.step import Step, StepSpec, StepStatus, open_step

_PROCESS_GROUP_TIMEOUT = timedelta(days=1)
"""A rank may read its data for hours between two collective operations."""


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def get_shard_slice(count: int) -> slice:
    """Return this rank's slice of `count` items. Only the last rank's is never empty."""
    return slice(
        count * get_rank() // get_world_size(), count * (get_rank() + 1) // get_world_size()
    )


def broadcast_object[Value](value: Value) -> Value:
    """Return the `value` of rank 0."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def all_reduce_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return the sums of all ranks' `metrics`, whose keys may differ."""
    if get_world_size() == 1:
        return metrics
    metrics_by_rank: list[Any] = [None] * get_world_size()
    dist.all_gather_object(metrics_by_rank, metrics)
    sums: Counter[str] = Counter()
    for rank_metrics in metrics_by_rank:
        sums.update(rank_metrics)
    return dict(sums)


def synchronise_buffers(module: nn.Module) -> None:
    """Copy the buffers of `module`, such as batch-norm statistics, from the last rank to all.

    The last rank is the only one that has a shard of every batch.
    """
    if get_world_size() > 1:
        for buffer in module.buffers():
            contiguous = buffer.contiguous()
            dist.broadcast(contiguous, get_world_size() - 1)
            buffer.copy_(contiguous)


def set_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Set `gradients` that were computed without autograd, and sum them over all ranks."""
    if get_world_size() > 1:  # DistributedDataParallel reduces only in autograd's hooks.
        with torch.enable_grad():
            backpropagate_gradients(*zip(parameters, gradients, strict=True))
    else:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


class _ParameterContainer(nn.Module):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.parameter_list = nn.ParameterList(parameters)

    def forward(self) -> None:
        """Do nothing: the task runs the forward pass."""


def make_gradient_reducer(parameters: Iterable[Tensor]) -> Callable[[], None]:
    """Return a function to call before each backward pass, so that it sums all ranks' gradients."""
    by_device = defaultdict(list)  # Joint training keeps its graph scores on the CPU.
    for parameter in parameters if get_world_size() > 1 else ():
        by_device[parameter.device].append(parameter)
    replicas = [
        nn.parallel.DistributedDataParallel(_ParameterContainer(group))
        for group in by_device.values()
    ]
    for replica in replicas:
        replica.register_comm_hook(None, _sum_bucket)

    def prepare_reduction() -> None:
        for replica in replicas:
            replica()

    return prepare_reduction


def _sum_bucket(state: None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    summed: torch.futures.Future[Tensor] = work.get_future().then(lambda future: future.value()[0])
    return summed


@contextmanager
def open_shared_step(spec: StepSpec) -> Iterator[Step | StepStatus]:
    """Open the step on rank 0, which publishes it. Other ranks only read its checkpoints."""
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    # Without a GPU for each rank, gloo can still sum gradients, wherever they are.
    gpu_count = torch.cuda.device_count()
    if gpu_count:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpu_count)
    has_gpu_per_rank = (
        gpu_count >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and not find_gpu_incompatibility()
    )
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_gpu_per_rank else "gloo", timeout=_PROCESS_GROUP_TIMEOUT
    )
    with ExitStack() as stack, _translate_rank_failures():
        stack.callback(dist.destroy_process_group)
        step = None
        try:
            step = stack.enter_context(open_step(spec)) if get_rank() == 0 else None
        finally:
            step = broadcast_object(step)
            dist.barrier()
        if not isinstance(step, Step):
            # With None, rank 0 has failed and reports the cause.
            yield step or StepStatus.UP_TO_DATE
            return
        if get_rank():
            root = step.scratch_directory / f"rank{get_rank()}"
            step.staging_directory = root / "out"
            step.scratch_directory = step.log_directory = root / "scratch"
            step.staging_directory.mkdir(parents=True)
            step.scratch_directory.mkdir()
            stack.enter_context(redirect_stderr(stack.enter_context(open(os.devnull, "w"))))
        yield step
        # Publishing removes the others' files. A barrier also lets the last collective finish,
        # whose threads would abort an interpreter that is shutting down.
        dist.barrier()


@contextmanager
def _translate_rank_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise SenoneError(f"another rank has stopped: {error}") from None
        raise


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when `parent_pid` does: torchrun's workers have their own sessions, and outlive it."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)
