"""GPU kernels in Triton. Matrix products stay with cuBLAS."""
