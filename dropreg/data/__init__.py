"""From users' files to arrays. Nothing here imports JAX."""
