"""The GPU kernels, the large GEMMs around them, and the autotuner that vouches for them."""
