"""Every option, declared once. The flags, the environment variables, the keywords and the reference page follow."""
