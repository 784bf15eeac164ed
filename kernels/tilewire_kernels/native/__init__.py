"""CPU kernels in C++, built once per instruction set."""
