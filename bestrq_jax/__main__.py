"""`python -m bestrq_jax COMMAND`."""

from bestrq_jax.cli import main

if __name__ == "__main__":
    main()
