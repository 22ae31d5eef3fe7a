"""Each Python process imports this at its start, workers too, since the folder is on PYTHONPATH."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from tools import cudasim
from tools.cudasim import activation

# The program may have a package named `tools` of its own.
del sys.path[0], sys.modules["tools"]
sys.modules["cudasim"] = cudasim
activation.activate()
