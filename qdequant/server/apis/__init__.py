"""One file for each API: how its request is read, and how its answer is written."""
