"""Reading, splitting and tokenising pairs."""
