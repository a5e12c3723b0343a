"""Training one model, its folder, and scoring with it."""
