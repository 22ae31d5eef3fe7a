"""Tools for whole models: `convert`, `enable`, `warm_up`, `record` and `explain`."""
