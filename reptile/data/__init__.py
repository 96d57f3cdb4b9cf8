"""Data sources, preprocessing, and the HDF5 store that training reads."""
