"""Uploads wheels and sdists to a package index."""
