"""Runs a text's chunks through a model a block at a time, so that the model need not fit the GPU."""
