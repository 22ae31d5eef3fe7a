"""A pytest plugin under which an illegal access on a GPU costs one test: `-p tools.gpu_check.guard -n N`.

Such an access spoils a process's CUDA context for good, and shows only at a later call. So each worker
waits for the GPU after each phase of a test, and ends if that fails. xdist then fails that one test, and
starts a fresh worker for the others.
"""

import os
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest
from xdist.workermanage import NodeManager, WorkerController

_FOLDER = pytest.StashKey[Path]()
"""Where a worker leaves its reason for ending, under its own name."""


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput") or config.option.collectonly:
        return
    # The schedulers that group tests run a crashed test again, for ever.
    if config.option.dist != "load":
        raise pytest.UsageError("tools.gpu_check.guard needs -n with xdist's default, --dist=load")
    config.option.maxworkerrestart = str(sys.maxsize)
    # After Ctrl-C the failures are printed only once the workers are gone, and one may be stuck in a kernel.
    NodeManager.EXIT_TIMEOUT = 1
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    config.stash[_FOLDER] = Path(folder.name)


def pytest_configure_node(node: WorkerController) -> None:
    node.workerinput["last_words"] = str(node.config.stash[_FOLDER] / node.gateway.id)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    try:
        settle(frees_memory=call.when == "teardown")
    except RuntimeError as error:
        # The report is not sent, so the test counts once: as the one that its worker died in.
        words = f"{report.longreprtext}\n\nThe GPU's context is spoilt after the {call.when}: {error}"
        Path(item.config.workerinput["last_words"]).write_text(words.strip())  # type: ignore[attr-defined]
        os._exit(1)
    return report


def pytest_handlecrashitem(report: pytest.TestReport) -> None:
    node = report.node
    if (last_words := node.config.stash[_FOLDER] / node.gateway.id).exists():
        report.longrepr = last_words.read_text()


def settle(frees_memory: bool) -> None:
    """Raises what the launches so far have met. The workers share the GPU, so none may hoard its memory."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
        if frees_memory:
            torch.cuda.empty_cache()
