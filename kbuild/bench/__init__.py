"""`kbuild bench`: times a project's entry points."""
