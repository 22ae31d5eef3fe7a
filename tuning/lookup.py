"""Times a new process's first lookup in a large cache, from a folder and from an exported file.

The time runs from the cache's path to the nearest entry for a batch size that has none of its own. It leaves
out imports, and the files are in the operating system's page cache.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tconv.cache.entry import Entry, Value, dump_export
from tconv.cache.store import Store, open_store
from tconv.ops.conv.key import ConvKey
from tconv.version import library_versions
from tconv.workloads.workload import parse_layer

DEVICE = "Benchmark GPU"
# Each layer has an entry for 4 batch sizes times 10 lengths, all of which a lookup reads.
BATCHES, LENGTHS = 4, 10


def key_of(layer: int, batch: int, length: int) -> ConvKey:
    channels = 16 * (layer + 1)
    record = {"input": [batch, channels, length], "weight": [channels, 16, 3], "groups": layer + 1}
    return ConvKey.of(parse_layer(record).problem("forward"))


def entry_of(number: int) -> Entry:
    layer, bucket = divmod(number, BATCHES * LENGTHS)
    key = key_of(layer, 2 ** (bucket % BATCHES), 64 * 2 ** (bucket // BATCHES))
    config: dict[str, Value] = {"block_m": 128, "block_n": 16, "block_k": 16, "warps": 4, "stages": 3}
    return Entry(
        DEVICE, key, "measured", "triton", "gemm_gather", 1, config, 48, library_versions(), 1.0, 2.0
    )


def first_lookup_ms(cache: str) -> float:
    wanted, nearest = key_of(0, 100, 64), key_of(0, 2 ** (BATCHES - 1), 64)
    began = time.perf_counter()
    found = open_store(cache).neighbours(DEVICE, wanted)[0]
    seconds = time.perf_counter() - began
    if found.key != nearest:
        sys.exit(f"the lookup found {found.key}, not {nearest}")
    return seconds * 1e3


def main(count: int, runs: int) -> None:
    entries = [entry_of(number) for number in range(count)]
    print(f"{count} entries, {runs} new processes. {os.cpu_count()} {platform.machine()} cores,", end=" ")
    print(f"Python {platform.python_version()}, tconv {library_versions()['tconv']}.\n")
    print("| Cache | Median ms | Slowest ms |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        store, exported = Store(Path(scratch, "cache")), Path(scratch, "tuned.json")
        for entry in entries:
            store.write(entry)
        exported.write_text(dump_export(entries))
        for name, path in (("folder", store.path), ("exported file", exported)):
            command = [sys.executable, __file__, "--look-in", str(path)]
            times = [float(subprocess.check_output(command)) for _ in range(runs)]
            print(f"| {name} | {statistics.median(times):.1f} | {max(times):.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--look-in", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.look_in:
        print(first_lookup_ms(given.look_in))
    else:
        main(given.entries, given.runs)
