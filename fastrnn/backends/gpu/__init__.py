"""What the GPU back ends share: the large GEMMs around their kernels, and the choice among them."""
