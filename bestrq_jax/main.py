"""`python -m bestrq_jax.main`: the same as `bestrq train`."""

import sys

from bestrq_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
