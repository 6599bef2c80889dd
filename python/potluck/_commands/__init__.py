"""The subcommands of `potluck` that run Python code."""
