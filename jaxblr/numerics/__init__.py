"""Triangles, special functions and chunked maps. Nothing here knows about priors."""
