"""The modules, which own the parameters."""
