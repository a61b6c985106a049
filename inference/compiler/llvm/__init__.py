"""The interface to numba and LLVM: operators, the SIMD vector type and the disk cache."""
