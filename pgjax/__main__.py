"""`python -m pgjax` is the `pgjax` command."""

from pgjax.cli import main

if __name__ == "__main__":
    main()
