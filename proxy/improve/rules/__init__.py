"""Pure rules of the improvement cycle. Only `statistics`, `gate` and `split` require SciPy."""
