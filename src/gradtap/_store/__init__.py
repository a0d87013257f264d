"""A watched run on disk. docs/formats.md describes it."""
