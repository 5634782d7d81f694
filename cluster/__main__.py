"""`python -m cluster` is the `quire` command, for a checkout that isn't installed."""

from cluster.cli import main

if __name__ == "__main__":
    main()
