"""Running a user's JAX function on other numbers than floats: intervals, and rational functions."""
