"""Divides a pass's gradient into parts that sum to it: one for each term of the loss, or for each sample."""
