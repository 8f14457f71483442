"""Sharing a fit between the processes that torchrun starts."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from attnfield.theory.errors import AttnfieldError
from attnfield.theory.shard import Shard


def use_own_gpu() -> None:
    """Under torchrun, "cuda" means the GPU of this process."""
    if (
        "LOCAL_RANK" in os.environ
        and torch.cuda.is_available()
        and not distributed.is_initialized()
    ):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


@contextmanager
def joined(device: torch.device, job: str, wanted: bool | None) -> Iterator[Shard]:
    """This process's shard. A group that the caller made is used only if `wanted`, because a
    training script may fit on one of its ranks alone."""
    theirs = distributed.is_initialized()
    launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "MASTER_ADDR" in os.environ
    if not (launched and not theirs if wanted is None else wanted):
        yield Shard()
        return
    if not theirs:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

    def add_up(tensor: Tensor) -> None:
        there = tensor.to(device)  # NCCL takes only tensors on the GPU.
        distributed.all_reduce(there)
        tensor.copy_(there)

    try:
        jobs: list[str | None] = [None] * distributed.get_world_size()
        distributed.all_gather_object(jobs, job)
        if len(set(jobs)) > 1:
            raise AttnfieldError("every process must be given the same model, corpus and settings")
        logging.getLogger("attnfield").info(f"Process {distributed.get_rank() + 1} of {len(jobs)}")
        yield Shard(distributed.get_rank(), len(jobs), add_up)
    finally:
        if not theirs:
            distributed.destroy_process_group()
