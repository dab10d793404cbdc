"""Git's formats, read from any source of files. Git itself is never run, so no hook or filter is."""
