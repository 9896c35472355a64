"""Run by `test_processes.py`: two processes train on half a batch each, and on all of it."""

import copy
import sys

import torch
import torch.distributed as dist

import loopgrad as lg


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def worker(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        lg.nn.TableConv2d(2, 8, lg.TapTable.sphere(4, 6)),
        lg.nn.DepthToSpace(2),
        lg.nn.TableConv2d(2, 3, lg.TapTable.sphere(8, 12)),
    )
    x = torch.randn(6, 2, 4, 6)
    alone = train(copy.deepcopy(model), x)
    shared = train(torch.nn.parallel.DistributedDataParallel(model), x[rank::2])
    torch.testing.assert_close(shared, alone)
    dist.destroy_process_group()
    print("same")


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, (sys.argv[1],), nprocs=2)
