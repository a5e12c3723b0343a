"""The kernels, and the choice among them."""
