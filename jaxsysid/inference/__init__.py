"""Using a model: simulate, forecast, filter, smooth, score."""
