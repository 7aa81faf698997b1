"""Jitted training: a pure step, and fitting, sweeps and cross-validation over it."""
