"""The search over configs. Only this package imports Optuna."""

import concurrent.futures
import importlib

# Optuna keeps the errors of its optional imports, and with them every frame of the importing thread.
# Those would hold the tensors of the step that first searches.
with concurrent.futures.ThreadPoolExecutor(1) as _pool:
    _pool.submit(importlib.import_module, "optuna")
