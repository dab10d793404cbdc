"""Takes a git repository back ref by ref."""
