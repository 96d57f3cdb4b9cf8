"""A local web page for fitting a classifier interactively.

The browser stores the classes and images. The server caches uploads and computes predictions.
"""
