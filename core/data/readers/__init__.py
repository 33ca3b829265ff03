"""Files as records. One that cannot be read is reported in its place, so the others keep their numbers."""
