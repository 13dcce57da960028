"""`python -m gemmtune`."""

from gemmtune.cli import main

if __name__ == "__main__":
    main()
