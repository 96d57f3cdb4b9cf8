"""Label manifests: tables that pair each image with its label."""
