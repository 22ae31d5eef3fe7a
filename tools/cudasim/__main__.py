"""python tools/cudasim COMMAND...: runs a command so that every Python process in it sees a simulated GPU."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tools.cudasim import command

if sys.argv[1:2] in ([], ["-h"], ["--help"]):
    print(__doc__)
    sys.exit(0 if sys.argv[1:] else 2)
command.execute(sys.argv[1:])
