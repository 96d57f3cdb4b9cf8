"""Sampling of evaluation episodes and meta-training tasks."""
