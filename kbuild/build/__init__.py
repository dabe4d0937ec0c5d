"""From sources to extension libraries: the toolchain, the plan, staleness, ninja and the cache."""
