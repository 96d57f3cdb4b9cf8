"""Data sources. Each lists its labeled examples without reading them."""
