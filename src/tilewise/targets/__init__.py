"""What each chip can do, read from one TOML file per chip."""
