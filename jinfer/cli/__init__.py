"""The jinfer command: one file per subcommand."""
