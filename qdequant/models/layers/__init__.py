"""The layers that architectures are built from. Each reads its own tensors, by llama.cpp's names."""
