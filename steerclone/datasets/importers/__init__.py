"""Readers of other projects' recordings. `reader.import_log` is the entry point."""
