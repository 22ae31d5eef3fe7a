"""Tools for whole models: `convert`, `enable`, `warm_up`, `record`, `explain` and `lower`."""
