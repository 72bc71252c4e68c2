"""The graph kernel: a sum of diffusion kernels over landmarks. See docs/graph-kernel.md."""
