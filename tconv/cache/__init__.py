"""The tuning cache. docs/formats.md describes its files, which every later release must read."""
