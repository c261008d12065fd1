"""Refinement by gradients: parameters, losses, the one optimiser loop and the refiners."""
