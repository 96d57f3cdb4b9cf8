"""The commands. Each imports its dependencies when it runs, so that `--help` starts quickly.

A command function's docstring is its help text, and each parameter is documented by its
annotation. Flags are declared explicitly, so renaming a parameter does not change them.
"""
