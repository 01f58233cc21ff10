"""`python -m polu_cli`, which is how `torchrun -m polu_cli` starts us."""

from polu_cli.main import main

if __name__ == "__main__":
    main()
