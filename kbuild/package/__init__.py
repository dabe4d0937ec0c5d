"""Projects: checking one, building its wheel, testing that, and starting a new one."""
