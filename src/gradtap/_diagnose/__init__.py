"""Follows values through the forward, to name the line behind a NaN, a lost gradient or an overwritten tensor."""
