"""Quantizes whole files: the choice of a type for each tensor, and the pipeline that carries it out."""
