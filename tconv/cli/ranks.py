"""Lets a rank fail its job without ending the others' work: torchrun kills them all when one has failed."""

import contextlib
import datetime
import math
import os
import sys
import time
from collections.abc import Iterator

import torch.distributed

from tconv.cli import output

_CONNECTING = datetime.timedelta(minutes=1)
# A rank on a host that has died never ends.
_PATIENCE_SECONDS = 24 * 3600


@contextlib.contextmanager
def failing_last(rank: int, world: int, deadline: float) -> Iterator[None]:
    """Holds back the block's error until every rank has left its block, or for a day past the deadline."""
    give_up = None
    try:
        yield
    except Exception:
        give_up = (time.monotonic() if deadline == math.inf else deadline) + _PATIENCE_SECONDS
        raise
    finally:
        if world > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            sys.stdout.flush()  # This process may be killed as soon as it has said that it has ended.
            try:
                _end(rank, world, give_up)
            except torch.distributed.DistError as error:
                output.say(f"rank {rank} of {world} cannot reach torchrun's store: {error}")


def _end(rank: int, world: int, give_up: float | None) -> None:
    """Notes this rank's end in torchrun's own store, and waits for the others' if there is a time to."""
    store = torch.distributed.TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_CONNECTING
    )
    # The store outlives a restart of the ranks, and each of several commands in one script.
    attempt = f"tconv/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    ended = f"{attempt}/ended/{store.add(f'{attempt}/commands/{rank}', 1)}"
    if store.add(ended, 1) < world and give_up is not None:
        output.say(f"rank {rank} of {world} has failed, and exits once the other ranks have ended")
        while store.add(ended, 0) < world and time.monotonic() < give_up:
            time.sleep(1)
