"""`kbuild init --from-setup-py`."""
