"""Factorisations that take arrays and return arrays, and know nothing of beliefs or shifts.

None tells a response from a column: with k responses, the last k columns are `Y`, and the last
k × k block of the factor is the root of their residual cross-products.
"""
