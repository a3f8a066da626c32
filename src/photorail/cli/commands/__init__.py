"""The commands. Their imports are lazy, so that `--help` loads no simulator code."""
