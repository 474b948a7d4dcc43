"""Puts the chunks of a text through a model without the engine, and scores its predictions."""
