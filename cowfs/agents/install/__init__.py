"""`cowfs install` and `cowfs uninstall`: the edits to each harness's settings."""
