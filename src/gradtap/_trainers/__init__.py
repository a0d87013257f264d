"""Callbacks that open and close a watch for a trainer. gradtap.extras has their public names."""
