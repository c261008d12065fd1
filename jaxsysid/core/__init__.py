"""Data, models, results, the precision rule and small differentiable linear algebra."""
