"""The search over configs. Only `study` and `journal` import Optuna."""
