"""What workers are sent of the user's script: its globals, its modules and its surroundings."""
