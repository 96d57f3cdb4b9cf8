"""Reading, parsing and encoding tables of regression tasks."""
