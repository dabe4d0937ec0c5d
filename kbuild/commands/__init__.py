"""The command line, one file a command. Each imports its work only when it runs, so that `--help` stays quick."""
