"""What every framework's head shares. Nothing here imports a framework."""
