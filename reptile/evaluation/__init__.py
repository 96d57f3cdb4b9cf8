"""Scoring and calibrating models on episodes."""
