"""`python -m lmc_interp`, for launchers that start a module."""

from lmc_interp.cli import main

if __name__ == "__main__":
    main()
