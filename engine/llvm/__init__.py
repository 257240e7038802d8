"""What the kernels need beyond plain numba, written as LLVM instructions."""
