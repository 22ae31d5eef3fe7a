"""Tools for whole models: `convert`, `enable`, `record` and `explain`."""
