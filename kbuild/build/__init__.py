"""Only the name that saved pickles of loaded modules refer to."""
