"""pandas and Polars frames: their channels and times on the way in, their index on the way out."""
