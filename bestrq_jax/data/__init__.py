"""Manifests, scanning, the batch plan and the loader."""
