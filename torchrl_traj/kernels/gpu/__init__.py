"""The Triton back end, for CUDA tensors."""
