"""The error of an unfitted estimator. Import it only to raise it: this loads scikit-learn."""

from reptile.errors import UserError

try:
    from sklearn.exceptions import NotFittedError as _SklearnNotFittedError
except ImportError:  # scikit-learn is optional; its class is a ValueError and an AttributeError
    _SklearnNotFittedError = AttributeError


class NotFittedError(UserError, _SklearnNotFittedError):  # type: ignore[misc]
    """A `UserError` that is also scikit-learn's `NotFittedError`, if that is installed."""
