"""`svd` and `eigh` on the host, for callers who see no bounds.

Rounding beside ‖A‖ can drown a small value. Then the search is repeated in double precision, with
the large values deflated, or through a factorisation. What still drowns raises.
"""
