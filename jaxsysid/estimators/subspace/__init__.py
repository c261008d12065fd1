"""Subspace identification by canonical correlation analysis."""
