"""Gamma and Student-t functions, quadrature, root finding and minimisation."""
