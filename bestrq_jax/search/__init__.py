"""Hyperparameter search on Optuna. Only the processes of trials import JAX."""
