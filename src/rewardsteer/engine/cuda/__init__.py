"""Steps on a GPU: Triton attention inside CUDA graphs."""
