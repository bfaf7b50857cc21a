"""The entry point of `python -m nightrec.deployments.cli`."""

from nightrec.deployments.cli import main

if __name__ == "__main__":
    main()
