"""The kernels, and torch's own operators behind the same contract."""
