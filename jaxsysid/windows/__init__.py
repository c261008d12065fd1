"""Second moments of the sliding windows of a record."""
