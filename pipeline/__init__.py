"""The command-line interface. The logic is in `reptile`, which never imports this package."""
