"""What every package may use: errors, files, escaping, plots, signals, seeding and time budgets."""
