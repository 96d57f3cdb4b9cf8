"""Image decoding and preprocessing.

Every export contains a copy of this package. It therefore uses relative imports, Python 3.11
syntax, and no dependency but NumPy and Pillow (and a HEIF decoder, for HEIC files only).
"""
