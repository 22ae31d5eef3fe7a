"""`tconv run`, with real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import commands

ROOT = Path(__file__).parents[2]
TCONV = [sys.executable, "-m", "tconv"]


def run(*words, **variables):
    return subprocess.run(
        [*TCONV, *map(str, words)],
        cwd=ROOT,
        env=os.environ | variables,
        text=True,
        capture_output=True,
        input="typed",
    )


@pytest.mark.long
def test_the_program_keeps_its_arguments_streams_status_and_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'own'")
    (tmp_path / "job.py").write_text(
        "import sys, sitecustomize\n"
        "print(sys.argv[1:], input(), sitecustomize.MARK, 'torch' in sys.modules)\n"
        "sys.exit(7)"
    )
    done = run("run", "-m", "job", "--record", "a b", "--help", PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout) == (7, "['--record', 'a b', '--help'] typed own False\n")
    assert "no Triton kernel" in done.stderr


@pytest.mark.long
def test_a_signal_reaches_the_program_once_and_ends_the_command_alike(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *given: os.write(1, b'heard'))\n"
        "time.sleep(0.5); print(flush=True); time.sleep(60)"
    )
    command = [*TCONV, "run", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGUSR1)
        time.sleep(1)
        process.terminate()
        assert (process.stdout.read(), process.wait()) == (b"heard", -signal.SIGTERM)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent.py"], "neither a script nor a command"),
        (["run", "--bucket", "NB", "true"], "PATTERN=KEY"),
        (["run", "--record-limit", "0", "true"], "--record-limit"),
        (["tune", "--wider"], "--wider is for a folder"),
        (["tune", ROOT, "--batch", 2], "--batch is for workloads"),
        (["tune", ROOT, ROOT / "README.md"], "either workloads or recordings"),
    ],
)
def test_bad_arguments_are_refused(words, message):
    assert message in commands.tconv(*words, status=2).stderr


@pytest.mark.long
@pytest.mark.cuda
def test_the_ranks_of_torchrun_adopt_and_share_one_table(simulator, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import sys; sys.path.insert(0, '.')\n"
        "from tests.adoption import library\n"
        "sys.stdout.write(f'{library.served(library.twice)}\\n')"
    )
    done = run(
        "run",
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        script,
    )
    assert (done.returncode, done.stdout) == (0, "(4, 4)\n" * 2), done.stderr
    (row,) = (line for line in done.stderr.splitlines() if line.startswith("plain n=100"))
    assert row.split()[-3:] == ["3", "1", "1.8"]
