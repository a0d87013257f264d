"""The `gradtap` command."""
