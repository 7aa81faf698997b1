"""The command line: thin layers over the Python functions."""
