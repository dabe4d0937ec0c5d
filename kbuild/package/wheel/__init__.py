"""A project's wheel: its contents, metadata and tags, and the archive itself."""
