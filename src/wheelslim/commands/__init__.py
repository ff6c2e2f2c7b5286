"""The five commands, each with the analysis behind its report."""
