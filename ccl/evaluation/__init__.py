"""Score maps -> counts -> results. One evaluator serves training, adaptation, searches and `ccl score`."""
