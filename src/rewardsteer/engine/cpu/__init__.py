"""CPU kernels, written in Python and compiled for this processor by LLVM when a model loads."""
