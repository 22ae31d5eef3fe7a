"""One of two ranks on gloo, run by test_distributed.py: `python -m tests.models.ranks RANK FOLDER`."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tconv
from tconv.launch.plan import Plan
from tests.models.support import network


def seeded():
    torch.manual_seed(0)
    return network().double()


def trained(model, samples):
    """The parameters after two steps on these samples of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in torch.randn(2, 2, 3, 4, 4, generator=torch.Generator().manual_seed(1)).double():
        optimizer.zero_grad()
        model(batch[samples]).square().mean().backward()
        optimizer.step()
    return [own.full_tensor() if hasattr(own, "full_tensor") else own for own in model.parameters()]


def converted_then_ddp(rank):
    tconv.convert(model := seeded())
    return DistributedDataParallel(model)


def ddp_then_converted(rank):
    tconv.convert(model := DistributedDataParallel(seeded()))
    if rank == 0:  # It must not wait for the other.
        assert tconv.explain(model, torch.ones(1, 3, 4, 4).double()).rows[0].layer == "module.1"
    return model


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def converted_then_sharded(rank):
    tconv.convert(model := seeded())
    return sharded(model)


def sharded_then_converted(rank):
    report = tconv.convert(model := sharded(seeded()))
    assert [row.reason for row in report.rows] == [
        "fully_shard has wrapped it; convert before sharding",
        None,
        None,
    ]
    return model


STACKS = (converted_then_ddp, ddp_then_converted, converted_then_sharded, sharded_then_converted)


def main(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=3), world_size=2, rank=rank)
    tconv.configure(backend="triton")
    launched, run, results = [], Plan.__call__, {}
    Plan.__call__ = lambda plan, *operands: launched.append(plan) or run(plan, *operands)
    for stack in STACKS:
        model = stack(rank)
        launched.clear()
        results[stack.__name__] = trained(model, [rank]), len(launched)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
