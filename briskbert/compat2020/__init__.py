"""What the 2020 application did otherwise than briskbert does, for the runs that ask for it."""
