"""Choices that fix a shape, such as an order or a horizon, and so run eagerly."""
