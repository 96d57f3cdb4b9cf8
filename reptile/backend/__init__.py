"""Everything that runs in TensorFlow.

Modules take `tf` and `keras` from `runtime`, which configures them before their first import.
Only `predictor` can be imported without loading them.
"""
