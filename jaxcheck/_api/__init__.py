"""The public functions, which validate and delegate."""
