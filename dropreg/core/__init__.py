"""Heads, losses, masks and estimates: what every route to the penalty is built from."""
