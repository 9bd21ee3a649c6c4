"""Weights to and from PyTorch, under the keys that SpeechBrain uses."""
