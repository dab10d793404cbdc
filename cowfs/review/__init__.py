"""The results of the commands that read the history: `log`, `show`, `diff`, `cat` and `blame`."""
