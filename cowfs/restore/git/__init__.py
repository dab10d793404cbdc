"""Takes a git repository back ref by ref, and keeps it sound."""
