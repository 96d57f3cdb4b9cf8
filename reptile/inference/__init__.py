"""Fitting a model to a user's support set, and predicting, checking and exporting with it."""
