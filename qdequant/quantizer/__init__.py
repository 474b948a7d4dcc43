"""Quantizes whole files: llama.cpp's choice of a type for each tensor, and the pipeline that carries it out."""
