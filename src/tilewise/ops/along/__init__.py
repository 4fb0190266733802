"""What every op along axes is made of: its record, its rows and its sizes."""
