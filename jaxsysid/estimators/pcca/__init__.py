"""Canonical correlation analysis as a latent-variable model."""
