"""Tools for experiments: sweeps, comparisons and figures. No training script imports them."""
