"""`python -m dropreg`."""

from dropreg.cli.main import console

if __name__ == "__main__":
    raise SystemExit(console())
