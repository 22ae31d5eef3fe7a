"""One of two ranks on gloo, run by test_networks.py: `python -m tests.fused.ranks RANK FOLDER`."""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tconv
from tconv.launch.plan import Plan
from tests.fused.support import block, images, scrambled


class Network(nn.Sequential):
    """Within DDP, Dynamo starts only at a `forward` that is not torch's own."""

    def forward(self, x):
        return super().forward(x)


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(minutes=6), world_size=2, rank=rank
    )
    tconv.configure(backend="triton")
    launched, run = [], Plan.__call__

    def noted(plan, *operands, **named):
        launched.append(plan.problem.kind)
        return run(plan, *operands, **named)

    Plan.__call__ = noted
    torch.manual_seed(0)
    # The middle layers fill a bucket, so Dynamo cuts the graph in two.
    model = scrambled(
        Network(*block(), nn.Conv2d(4, 8, 1), nn.Conv2d(8, 4, 65, padding=32), *block())
    ).double()
    ours, theirs = (DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    compiled = torch.compile(ours, backend="tconv", options={"compile_threads": 1})
    torch.manual_seed(rank)
    for x in [images(2, 4, 5, 5) for _ in range(2)]:
        for own in (compiled, theirs):
            own(x).square().sum().backward()
    torch.testing.assert_close(*([own.grad for own in side.parameters()] for side in (ours, theirs)))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    backward = ["fused_backward", "fused_backward", "statistics_backward"]
    assert launched == [*["fused_forward"] * 3, *backward] * 2, launched
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
