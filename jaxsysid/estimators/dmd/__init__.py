"""Ridge dynamic mode decomposition, and the choice of its ridge."""
