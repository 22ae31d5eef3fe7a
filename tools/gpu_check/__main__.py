"""`make gpu-check` and `make gpu-check-all`: what only a GPU can show, saved in a folder after each step."""

import argparse
import sys
from pathlib import Path

from tools.gpu_check import pieces

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true", help="the next piece of the run over all real layers")
    options = parser.parse_args()
    sys.exit(pieces.main(options.folder, options.all))
