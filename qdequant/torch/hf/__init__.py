"""Between GGUF files and Hugging Face's libraries: transformers' models, and PEFT's adapters."""
