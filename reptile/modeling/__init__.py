"""Trained models, and the NumPy rules that turn network outputs into predictions."""
