"""Running a stage on the device or the cluster that the user chose."""
