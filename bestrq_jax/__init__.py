"""Pretrain a speech encoder with BEST-RQ, and put it to work."""
