"""Distributed execution on Ray. No other package imports Ray."""
