"""The model of train.py, trained data-parallel. Each rank's steps carry the energy of its own GPU.

opentelemetry-instrument torchrun --nproc-per-node=2 examples/ddp.py
"""

import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from train import Sorter, parse_arguments, train


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(Sorter().to(device))
    train(model, device, parse_arguments().steps, log=print if rank == 0 else lambda line: None)
    del model  # first, since freeing a gloo group along with it can deadlock
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
