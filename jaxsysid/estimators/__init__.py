"""The closed-form fits."""
