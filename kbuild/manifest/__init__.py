"""kbuild.toml: finding it, reading it, and saying where it is wrong."""
