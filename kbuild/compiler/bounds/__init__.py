"""Keeps every subscript in range: by a proof at the launch where it can, and otherwise by a check in the kernel."""
