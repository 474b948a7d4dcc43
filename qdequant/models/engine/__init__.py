"""Runs requests in batches. docs/engine.md follows one from the call to its tokens."""
