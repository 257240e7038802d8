"""Tells transformers which worker this is, and keeps it from starting DDP under torchrun or MPI."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers.training_args import ParallelMode, TrainingArguments

from hogwild._frameworks.barriers import barriers
from hogwild._frameworks.main_process import unless_distributed
from hogwild.worker import job
from hogwild.worker.job import Job

_SIGNS_OF_DDP = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


@contextlib.contextmanager
def as_one_of(here: Job, args: TrainingArguments) -> Iterator[None]:
    """Around the making of the accelerator. That sees one process, so it gathers nothing and waits for nobody."""
    if args.deepspeed or args.fsdp:
        raise ValueError("deepspeed and fsdp cannot be used with hogwild, whose workers each hold the whole model")
    if here.workers > 1 and args.auto_find_batch_size:
        raise ValueError("with auto_find_batch_size each worker would split the data its own way; set a batch size")
    with mock.patch.dict(os.environ):
        for name in _SIGNS_OF_DDP:
            os.environ.pop(name, None)
        if torch.distributed.is_initialized():  # TrainingArguments starts it under torchrun, in any parallel mode
            torch.distributed.destroy_process_group()
        if args.parallel_mode == ParallelMode.DISTRIBUTED:
            args.ddp_backend = None
            vars(args).pop("_setup_devices", None)
        if args.device.type == "cuda" and here.workers > 1:  # or each would spread itself over every GPU
            device = torch.device("cuda", here.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
            vars(args).update(_setup_devices=device, _n_gpu=1)
        yield


def _tell_transformers() -> None:
    answers: dict[str, Callable[..., Any]] = {
        "process_index": lambda _: job.rank(),
        "local_process_index": lambda _: job.current().local_rank,
        "main_process_first": lambda args, local=True, desc="": barriers.main_process_first(local, args.ddp_timeout),
    }
    for name, ours in answers.items():
        unless_distributed(TrainingArguments, name, ours, lambda args: args.world_size)


_tell_transformers()
