"""What a GGUF file says of its model: the config, the weights and the advice on sampling."""
