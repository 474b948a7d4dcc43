"""What the quantizer learns from putting a text through a model: about each matrix's inputs, and its effect."""
