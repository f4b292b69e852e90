"""CPU kernels: SIMD types for numba, matrix products and quantised layers."""
