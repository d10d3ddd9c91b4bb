"""What every layer may use: errors, files, random streams and facts about the machine."""
