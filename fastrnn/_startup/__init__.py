"""What Python runs before torch is imported. `fastrnn run` puts this folder on PYTHONPATH."""
